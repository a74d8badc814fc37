"""Tensors in which transformers stacks a layer's experts. The decoder has a tensor for each expert instead."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.checkpoint.adapters.base_model import ExpertPart
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import TensorSource, indices_of, whole


@dataclass(frozen=True)
class Stacking:
    """How transformers' module lays out a stack. By default, [experts, outputs, inputs] with the gate's rows first."""

    is_saved: bool = False  # transformers cannot read a tensor for each expert, so a saved model has the stacks
    transposed: bool = False  # [experts, inputs, outputs]
    interleaved: bool = False  # the outputs of the gate and of the up projection alternate
    either_way: bool = False  # a checkpoint has it transposed if its shape fits only that way
    published: tuple[tuple[str, str], ...] = ()  # how the names of the stacks end in checkpoints, and in the module


class Stack(NamedTuple):
    names: Sequence[Sequence[str]]  # for each expert, the tensors that divide its outputs equally
    layout: Stacking

    def parts(self, outputs: int, transposed: bool) -> Iterator[ExpertPart]:
        """`outputs` are those of one expert in the stack."""
        count = len(self.names[0])
        runs = [range(index * outputs // count, (index + 1) * outputs // count) for index in range(count)]
        runs = [range(index, outputs, count) for index in range(count)] if self.layout.interleaved else runs
        for expert, names in enumerate(self.names):
            for name, rows in zip(names, runs, strict=True):
                yield ExpertPart(name, expert, rows, transposed)

    def expert_shape(self, part: tuple[int, ...]) -> tuple[int, ...]:
        """In the module, from the shape of one of the named tensors."""
        return (len(self.names[0]) * part[0], *part[1:])[:: -1 if self.layout.transposed else 1]


def as_saved(stacks: Mapping[str, Stack], tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """Stacked where transformers needs that. It cannot read our quantized matrices, so those stay apart."""
    saved = dict(tensors)
    for name, stack in stacks.items():
        names = [each for expert in stack.names for each in expert]
        if stack.layout.is_saved and not any(isinstance(saved[each], QuantizedTensor) for each in names):
            for theirs, ours in stack.layout.published:
                name = name.replace(ours, theirs)
            saved[name] = _Stacked(stack, {each: saved.pop(each) for each in names})
    return saved


class _Stacked:
    """It keeps the expert that is being read, since a row of a transposed one is a column of each of its parts."""

    def __init__(self, stack: Stack, parts: Mapping[str, TensorSource]) -> None:
        self._stack, self._parts = stack, parts
        self.shape = (len(stack.names), *stack.expert_shape(parts[stack.names[0][0]].shape))
        self._kept: dict[int, Array] = {}

    def read(self, selection: Sequence[Ranges]) -> Array:
        experts, rows, *others = selection
        values = np.empty(list(map(total_length, selection)), np.float32)
        for place, expert in enumerate(indices_of(experts).tolist()):
            if expert not in self._kept:
                self._kept = {expert: self._expert(expert)}
            chosen = self._kept[expert][indices_of(rows)]
            values[place] = convert(chosen.take(indices_of(others[0]), 1) if others else chosen, "float32")
        if rows and rows[-1].stop == self.shape[1]:
            self._kept = {}
        return values

    def _expert(self, expert: int) -> Array:
        sources = [self._parts[name] for name in self._stack.names[expert]]
        parts = [each.read(whole(each.shape)) for each in sources]
        if len({each.dtype for each in parts}) > 1:
            parts = [convert(each, "float32") for each in parts]
        joined = np.stack(parts, int(self._stack.layout.interleaved)).reshape(-1, *parts[0].shape[1:])
        return joined.T if self._stack.layout.transposed else joined
