"""Writing an ordinary checkpoint or adapter. The first rank writes, and asks the others for a piece at a time."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from shardwise.autoshard.handle import save
from shardwise.checkpoint.source import ADAPTER_CONFIG
from shardwise.checkpoint.writer import save_folder
from shardwise.distributed.collectives.process_group import gather
from shardwise.distributed.lockstep import meet, on_first_rank
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.nn.mesh_state import MeshState, placement_of
from shardwise.parts import as_local
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import READABLE, Array, dtype_name
from shardwise.tensors.module_tree import copy_structure, like, replace_tensors
from shardwise.tensors.torch_arrays import to_array
from shardwise.train.layout import check_shapes, counted_boxes, stored_tensors, whole_tensors
from shardwise.train.lora import check_adapter_is_all
from shardwise.train.replicas import replicas_of

_Request = tuple[str, Sequence[Ranges]]
_Piece = tuple[tuple[slice, ...], Array]  # where it goes in what was asked for


@as_local()
def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, timeout: float = 30) -> None:
    """Writes a checkpoint that transformers loads, or after `add_lora` an adapter that PEFT loads.

    Args:
        timeout: How many seconds rank 0 waits for the others to make the call.
    """
    placed = placement_of(model)
    mesh = placed.mesh
    meet(mesh, "save_pretrained", timeout)
    replicas_of(placed).rest()
    check_shapes(model, placed)
    check_adapter_is_all(model, placed)
    tensors, whole = stored_tensors(model), whole_tensors(model, placed)

    def exchange(request: _Request | None) -> list[_Piece] | None:
        if (request := mesh._from_first(request)) is None:
            return None
        own = _pieces(request[0], request[1], tensors[request[0]], placed) if request[0] in tensors else []
        return [piece for pieces in gather(mesh._world, own) for piece in pieces]

    def write() -> None:
        try:
            _write(model, placed, whole, folder, exchange)
        finally:
            exchange(None)

    while mesh.rank and exchange(None) is not None:
        pass
    on_first_rank(mesh, write)


def _write(
    model: Any, placed: MeshState, tensors: Mapping[str, Tensor], folder: Any, ask: Callable[[_Request], Any]
) -> None:
    first_names = {id(tensor): name for name, tensor in reversed([*tensors.items()])}
    unique = {
        name: _OnRanks(ask, name, tuple(tensors[name].shape), dtype_name(tensors[name].dtype))
        for name in first_names.values()
    }
    sources = {name: unique[first_names[id(tensor)]] for name, tensor in tensors.items()}
    dtypes = {name: source.dtype for name, source in sources.items()}
    add_files = placed.add_files or (lambda _folder: None)
    if placed.lora:
        _write_adapter(placed, sources, folder, add_files)
    elif placed.outline is not None:
        save.save_pretrained(folder, _outline(model, placed, tensors), sources, dtypes, add_files)
    else:  # only load_state_dict will read it
        save_folder(folder, sources, dtypes, add_files)


def _write_adapter(
    placed: MeshState, sources: Mapping[str, "_OnRanks"], folder: Any, add_files: Callable[[Path], object]
) -> None:
    def write_files(new: Path) -> None:
        (new / ADAPTER_CONFIG).write_text(json.dumps(placed.lora.config, indent=2) + "\n")
        add_files(new)

    own = {f"base_model.model.{name}": sources[name] for name in placed.lora.names if name in sources}
    save_folder(folder, own, {name: each.dtype for name, each in own.items()}, write_files, "adapter_model.safetensors")


def _outline(model: Any, placed: MeshState, tensors: Mapping[str, Tensor]) -> Any:
    """The whole model on the meta device, with the dtypes and settings that it has now."""
    outline = copy_structure(placed.outline)
    shapes = {name: tuple(each.shape) for name, each in stored_tensors(outline).items()}
    for name in shapes.keys() | tensors.keys():
        if name not in tensors or shapes.get(name) != tensors[name].shape:
            raise InvalidArgument(
                f"{name} was added, removed or resized after loading, so the config would not fit the saved weights. "
                "For another head, give model_class or config_overrides to shardwise.load."
            )
    outline.config = model.config
    if model.can_generate():
        outline.generation_config = model.generation_config
    was = dict(outline.named_parameters())
    if dtype := next((tensors[name].dtype for name, each in was.items() if tensors[name].dtype != each.dtype), None):
        replace_tensors(outline, lambda _, old: like(old, old.detach().to(dtype)) if old.is_floating_point() else old)
    return outline


def _pieces(name: str, selection: Sequence[Ranges], tensor: Tensor, placed: MeshState) -> list[_Piece]:
    pieces = []
    for box in counted_boxes(name, tensor, placed):
        axes = [
            _overlaps(ranges, start, size)
            for ranges, start, size in zip(selection, box.start, box.values.shape, strict=True)
        ]
        for parts in itertools.product(*axes):
            pieces.append((tuple(there for there, _ in parts), to_array(box.values[tuple(here for _, here in parts)])))
    return pieces


def _overlaps(wanted: Ranges, start: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Along one axis: each common run's place in what is wanted, and in the box."""
    position = 0
    for run in wanted:
        low, high = max(run.start, start), min(run.stop, start + size)
        if low < high:
            yield slice(position + low - run.start, position + high - run.start), slice(low - start, high - start)
        position += len(run)


@dataclass(frozen=True, eq=False)
class _OnRanks:
    ask: Callable[[_Request], list[_Piece]]
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, selection: Sequence[Ranges]) -> Array:
        if self.dtype not in READABLE:
            raise ShardwiseError(f"{self.name} has the dtype {self.dtype}, which cannot be saved.")
        values = np.empty(list(map(total_length, selection)), READABLE[self.dtype])
        pieces = self.ask((self.name, selection))
        if sum(piece.size for _, piece in pieces) != values.size:
            raise ShardwiseError(f"What the ranks hold of {self.name} does not make one whole tensor. Use tp=1.")
        for place, piece in pieces:
            values[place] = piece
        return values
