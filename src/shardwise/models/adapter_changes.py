"""Finding what an adapter changes about a decoder, in a form that needs no merging."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.checkpoint.adapters.base_model import Adaptable, Kind
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.adapters.merged import MergedMatrix, Renormalized
from shardwise.checkpoint.adapters.overlay import changed_tensors
from shardwise.checkpoint.digests import FileState
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.source import ADAPTER_CONFIG, ModelSource
from shardwise.checkpoint.wrapped import is_of_tower
from shardwise.errors import InvalidArgument, explained
from shardwise.models.adapters import as_stored
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import ModelSpec
from shardwise.models.unmerged import Change, UnmergedAdapter
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import ListedTensor, TensorSource, indices_of, same_values
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import ListedView, Transposed


class CannotStayApart(InvalidArgument):
    """The adapter can only be merged."""


@dataclass(frozen=True)
class Identity:
    shape: tuple[int, int]

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows, columns = map(indices_of, selection)
        return np.equal.outer(rows, columns).astype(np.float32)


def unmerged(name: str, adapter: Adapter, spec: ModelSpec, model: Adaptable) -> UnmergedAdapter:
    """It reads the views that a merge would give, so an adapter means the same either way. Refuses any other."""
    model = as_stored(model)
    changed, plan, head = changed_tensors(adapter, model), plan_decoder(spec, [1]), spec.head.weight
    linears, tables, biases = dict[str, Change](), dict[str, Change](), dict[str, TensorSource]()
    refused: dict[str, list[str]] = {}
    for key, tensor in changed.items():
        base, kind = model.tensors.get(key), model.kinds.get(key)
        weight = key.removesuffix("bias") + "weight" if key.endswith(".bias") else key
        held = spec.head_weight if weight == head else weight
        if base is None:
            fault = "adds a bias to a layer that has none"
        elif _is_copy(tensor, base):
            continue
        elif tensor.shape != base.shape:
            fault = "has a vocabulary of another size"
        elif key in plan.routed:
            fault = "changes routed experts"
        elif held not in plan.tensors:
            fault = "changes the keys and values of latent attention"
        elif weight not in model.kinds:
            fault = "changes more than linear layers and embeddings"
        elif key != weight:
            biases[held] = tensor
            continue
        elif change := _low_rank(tensor, base, kind) or (_whole(tensor) if kind == "table" or key == head else None):
            (tables if kind == "table" else linears)[held] = change
            continue
        else:
            fault = "changes whole matrices, unlike LoRA"
        refused.setdefault(fault, []).append(key)
    if refused:
        faults = " and ".join(f"{fault} ({some_of(keys)})" for fault, keys in refused.items())
        raise CannotStayApart(
            f"The adapter {name!r} {faults}, so it cannot be one of adapters. "
            f"Merge it instead, with adapter={adapter.name!r} (--adapter)."
        )
    files = [FileState.of(path) for path in (adapter.source.find(ADAPTER_CONFIG), adapter.path) if path]
    changes_tower = any(map(is_of_tower, adapter.named_tensors))
    return UnmergedAdapter(name, linears, tables, biases, files, _chat_template(adapter.source), changes_tower)


def _is_copy(tensor: TensorSource, base: TensorSource) -> bool:
    """PEFT saves some tensors that it has not trained, such as an embedding that has a LoRA."""
    are_listed = isinstance(tensor, StoredTensor) and isinstance(base, StoredTensor | ListedView)
    return tensor is base or (are_listed and same_values(tensor, base))  # type: ignore[arg-type]


def _low_rank(tensor: ListedTensor, base: TensorSource, kind: Kind | None) -> Change | None:
    view, normalized = tensor.source if isinstance(tensor, ListedView) else tensor, None
    if isinstance(view, Renormalized) and kind == "linear":
        normalized = view.lengths, view.source
        view = view.source
    if not isinstance(view, MergedMatrix) or not _is_copy(view.source, base):
        return None
    if kind == "transposed":
        return Change(Transposed(view.right, 0, 1), Transposed(view.left, 0, 1), view.scale)
    return Change(view.left, view.right, view.scale, normalized=normalized)


def _whole(tensor: TensorSource) -> Change:
    """With a row for each token, it is so tall that one more square matrix costs little."""
    return Change(tensor, Identity((tensor.shape[1], tensor.shape[1])), replaces=True)


def _chat_template(source: ModelSource) -> str | None:
    """That with which it was trained, if it was saved beside it."""
    if path := source.find("chat_template.jinja"):
        with explained(f"{path} cannot be read"):
            return path.read_text("utf-8-sig")
    settings: Mapping[str, object] = source.read_json("tokenizer_config.json") or {}
    return template if isinstance(template := settings.get("chat_template"), str) else None
