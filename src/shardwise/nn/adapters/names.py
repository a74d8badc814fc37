"""The names of tensors, which change when PEFT wraps their modules."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from shardwise.nn.mesh_state import MeshState
from shardwise.sharding.regions import join

T = TypeVar("T")
_OWN_PART = re.compile(r"\.(lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|modules_to_save)\.([^.]+)")


def adapter_of(name: str) -> str | None:
    """None for a tensor of the base model."""
    found = _OWN_PART.search(f".{name}")
    return found[2] if found else None


def is_replaced(name: str) -> bool:
    """Whether `modules_to_save` has put a copy in the place of its module."""
    return ".original_module." in name


def stored_name(name: str) -> str:
    """In a training checkpoint. The base model and the default adapter are named as in PEFT's own files."""
    if adapter_of(name) is None:
        return name.replace(".base_layer.", ".")
    return re.sub(r"(?:(\.lora_\w+)|\.modules_to_save)\.default(?![^.])", r"\1", name)


@contextlib.contextmanager
def following_modules(state: MeshState) -> Iterator[None]:
    """Afterwards, the state knows each tensor by its present name, and has forgotten those that are gone."""
    before = dict(state.model.named_modules())
    try:
        yield
    finally:
        paths = {module: path for path, module in state.model.named_modules()}

        def renamed(by_name: Mapping[str, T]) -> dict[str, T]:
            places = ((*name.rpartition(".")[::2], value) for name, value in by_name.items())
            return {join(paths[before[path]], own): value for path, own, value in places if before.get(path) in paths}

        # New dicts, since a grid's hooks keep the former ones together with the former names.
        state.splits, state.blocks, state.holders = renamed(state.splits), renamed(state.blocks), renamed(state.holders)
