"""Where a rank's values lie in each whole tensor, after tensor parallelism and FSDP have both divided it."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local
from shardwise.global_tensor.parameters import local_values
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.sharded.placements import full_shape, span_of
from shardwise.sharding.ranges import Span, spans_of, total_length
from shardwise.tensors.dtypes import Array
from shardwise.tensors.gather import Index, Selection
from shardwise.tensors.module_tree import named_tensors
from shardwise.tensors.torch_arrays import to_array


@dataclass(frozen=True)
class Box:
    values: Tensor  # a view of the rank's tensor
    start: tuple[int, ...]  # in the whole
    is_first: bool  # no earlier rank of this replica holds it

    @property
    def selection(self) -> Selection:
        return [(range(start, start + size),) for start, size in zip(self.start, self.values.shape, strict=True)]

    def read(self, index: Index) -> Array:
        return to_array(self.values[index].contiguous())


@as_local()
def local(tensor: Any) -> Tensor:
    return local_values(tensor).detach()


@as_local()
def global_shape(name: str, tensor: Tensor, state: MeshState) -> tuple[int, ...]:
    shape, split = full_shape(tensor.shape, state.blocks.get(name, ())), state.splits.get(name)
    if split and split.ranges:
        shape[split.axis] = state.split_size(name)
    return tuple(shape)


@as_local()
def boxes(name: str, tensor: Tensor, state: MeshState) -> list[Box]:
    """Of a parameter or buffer, or of its gradient or optimizer state."""
    mesh, split, values = state.mesh, state.splits.get(name), local(tensor)
    if split and split.style == "once" and mesh.head_group.index:
        return []
    shards, axes = state.blocks.get(name, ()), []
    for axis, size in enumerate(full_shape(tensor.shape, shards)):
        span = span_of(axis, size, shards)
        axes.append([Span(0, span.start, len(span), True)])
    dividing = [shard.group for shard in shards]
    if split and split.ranges:
        axes[split.axis] = spans_of(split.ranges, mesh.head_group.index)
        dividing.append(mesh.head_group)
    sides = mesh.head_group, mesh.input_group, mesh.weight_group, mesh.depth_group
    is_first = not any(group.index for group in sides if group not in dividing)
    is_first &= mesh.pp_rank == state.stages_of(name)[0]
    if isinstance(tensor, DTensor):
        first_row = mesh.dp_rank * -(-tensor.shape[0] // mesh.dp)  # as torch.chunk divides
        axes[0] = [_within(run, first_row, len(values)) for run in axes[0]]
    return [
        Box(
            values[tuple(slice(run.local_start, run.local_start + run.length) for run in runs)],
            tuple(run.start for run in runs),
            is_first and all(run.is_first for run in runs),
        )
        for runs in itertools.product(*axes)
        if all(run.length > 0 for run in runs)
    ]


def counted_boxes(name: str, tensor: Tensor, state: MeshState) -> list[Box]:
    """Over all the ranks, these hold each element once."""
    if state.mesh.dp_rank and not isinstance(tensor, DTensor):
        return []
    return [box for box in boxes(name, tensor, state) if box.is_first]


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers of the state_dict, under all their names."""
    return {
        name: tensor
        for name, tensor in named_tensors(model)
        for path, _, own_name in [name.rpartition(".")]
        if own_name not in model.get_submodule(path)._non_persistent_buffers_set
    }


def whole_tensors(model: nn.Module, state: MeshState) -> dict[str, Tensor]:
    """`stored_tensors` of the whole model, on the meta device. Every rank makes the call."""
    first_names: dict[int, str] = {}
    own = {
        name: (first_names.setdefault(id(each), name), global_shape(name, each, state), each.dtype)
        for name, each in stored_tensors(model).items()
    }
    listed = state.mesh.pp_group.gather_merged(own)
    made = {first: torch.empty(shape, dtype=dtype, device="meta") for first, shape, dtype in listed.values()}
    return {name: made[first] for name, (first, _, _) in listed.items()}


@as_local()
def check_shapes(model: nn.Module, state: MeshState) -> None:
    tensors = dict(named_tensors(model))
    for name, shards in state.blocks.items():
        axis, tensor = shards[0].axis, tensors.get(name)
        if tensor is None or tensor.shape[axis : axis + 1] != (len(span_of(axis, shards[0].size, shards)),):
            raise _replaced(name)
    for name, split in state.splits.items():
        tensor, own = tensors.get(name), split.ranges and total_length(split.ranges[state.mesh.head_group.index])
        if tensor is None or (split.ranges and tensor.shape[split.axis] != own):
            raise _replaced(name)


def _replaced(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name} was replaced or resized after the model was split. Change the model first and then call "
        "shardwise.parallelize, or give config_overrides to shardwise.load."
    )


def _within(run: Span, first_row: int, rows: int) -> Span:
    start, stop = max(run.local_start, first_row), min(run.local_start + run.length, first_row + rows)
    return Span(start - first_row, run.start + start - run.local_start, stop - start, run.is_first)
