"""Reading whole tensors back from the ranks, a run of rows at a time.

A tensor has planes, each a table: its "values", or if it is quantized its "groups" and the fields of `Blocks`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.models.held_weights import Question
from shardwise.models.identity import checksum_of, sampled_rows
from shardwise.models.shard_plan import DecoderPlan
from shardwise.models.spec import ModelSpec
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array
from shardwise.tensors.gather import Patch, assemble
from shardwise.tensors.sources import TensorSource, indices_of, whole
from shardwise.tensors.views import Transposed

_BATCH = 256


Ask = Callable[[Question], list[list[Patch]]]  # gives each rank's answer


@dataclass(frozen=True)
class _Plane:
    ask: Ask
    name: str
    plane: str
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows, columns = selection
        table = np.concatenate([self._read_run(run) for run in rows])
        return np.concatenate([table[:, run.start : run.stop] for run in columns], 1)

    def _read_run(self, rows: range) -> Array:
        answers = self.ask(Question(self.name, self.plane, rows))
        return assemble((len(rows), self.shape[1]), [patch for answer in answers for patch in answer])


@dataclass(frozen=True)
class _Line:
    """A plane as a scalar, a vector or a convolution's weight, with a row for each index of the first axis."""

    plane: _Plane
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows = selection[0] if selection else (range(1),)
        values = self.plane.read([rows, *whole(self.plane.shape[1:])]).reshape(-1, *self.shape[1:])
        for axis, ranges in enumerate(selection[1:], 1):
            values = values.take(indices_of(ranges), axis)
        return values.reshape(list(map(total_length, selection)))


def tensors_on_ranks(
    ask: Ask, spec: ModelSpec, plan: DecoderPlan, quant_formats: Mapping[str, QuantFormat]
) -> dict[str, TensorSource]:
    transposed = spec.transposed_weights

    def tensor(name: str, shape: tuple[int, ...]) -> TensorSource:
        held = _by_outputs(ask, name, shape[::-1] if name in transposed else shape, quant_formats.get(name))
        return Transposed(held, 0, 1) if name in transposed and name not in quant_formats else held

    return {name: tensor(name, planned.shape) for name, planned in plan.tensors.items()}


def checksums_on_ranks(
    ask: Callable[[list[Question]], list[list[list[Patch]]]],
    spec: ModelSpec,
    plan: DecoderPlan,
    quant_formats: Mapping[str, QuantFormat],
) -> dict[str, int]:
    """The same at any layout. It asks about many tensors at once, since a busy model answers only between steps."""
    transposed = spec.transposed_weights
    shapes = [(name, each.shape[:: -1 if name in transposed else 1]) for name, each in plan.tensors.items()]
    checksums: dict[str, int] = {}
    for batch in (shapes[start : start + _BATCH] for start in range(0, len(shapes), _BATCH)):
        questions = [each for name, shape in batch for each in _questions(name, shape, quant_formats.get(name))]
        answers = dict(zip(questions, map(list, zip(*ask(questions), strict=True)), strict=True))
        for name, shape in batch:
            checksums[name] = checksum_of(_by_outputs(answers.__getitem__, name, shape, quant_formats.get(name)))
    return checksums


def _questions(name: str, shape: tuple[int, ...], quant_format: QuantFormat | None) -> list[Question]:
    planes = quant_format.planes if quant_format else ["values"]
    by_input = ["groups", *["input_scales"] * quant_format.has_input_scales] if quant_format else []
    return [Question(name, plane, range(shape[1])) for plane in by_input] + [
        Question(name, plane, rows) for plane in planes for rows in sampled_rows(shape)
    ]


def _by_outputs(ask: Ask, name: str, shape: tuple[int, ...], quant_format: QuantFormat | None) -> TensorSource:
    """A matrix as [outputs, inputs], which is how the ranks hold it."""
    if len(shape) != 2:
        return _Line(_Plane(ask, name, "values", (math.prod(shape[:1]), math.prod(shape[1:]))), shape)
    return grouped_on_ranks(ask, name, shape, quant_format) if quant_format else _Plane(ask, name, "values", shape)


def grouped_on_ranks(ask: Ask, name: str, shape: tuple[int, ...], quant_format: QuantFormat) -> GroupedTensor:
    outputs, inputs = shape
    groups = _Line(_Plane(ask, name, "groups", (inputs, 1)), (inputs,))
    by_group = outputs, int(groups.read(whole([inputs])).max()) + 1
    codes = CodesInBlocks(_Plane(ask, name, "codes", shape), quant_format.kind)
    zeros = _Plane(ask, name, "zeros", by_group) if quant_format.has_zeros else None
    factors = _Plane(ask, name, "factors", (outputs, 1)) if quant_format.traits.has_factors else None
    scales = _Plane(ask, name, "scales", by_group)
    by_input = _Line(_Plane(ask, name, "input_scales", (inputs, 1)), (inputs,))
    input_scales = by_input if quant_format.has_input_scales else None
    return GroupedTensor(shape, quant_format, codes, scales, zeros, groups, factors=factors, input_scales=input_scales)
