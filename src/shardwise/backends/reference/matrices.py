"""A weight with its bias, and the weights of a layer's experts as one stack."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.reference.quantized import QuantizedWeight
from shardwise.backends.reference.workspace import cast, joined, most_items


class TorchMatrix(NamedTuple):
    weight: Tensor | QuantizedWeight
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def __call__(self, x: Tensor, in_float32: bool = False) -> Tensor:
        """In the weight's dtype, or in float32 if it has a bias."""
        if isinstance(self.weight, Tensor):
            weight = self.weight.float() if in_float32 else self.weight
            product = functional.linear(cast(x, weight.dtype), weight)
        else:
            product = self.weight.multiply(x, torch.float32 if in_float32 else self.weight.dtype)
        return product if self.bias is None else product + self.bias

    def look_up(self, rows: Tensor) -> Tensor:
        """float32. Rows that it lacks give zeros."""
        if not self.outputs:
            return torch.zeros(len(rows), self.weight.shape[1], dtype=torch.float32, device=rows.device)
        held = rows.clamp(0, self.outputs - 1)
        return self.weight[held].float().masked_fill_((held != rows)[:, None], 0)


class Groups:
    """Rows, sorted by the matrix that each has chosen. A choice of `count` is for a row that may get any values."""

    def __init__(self, choices: Tensor, count: int) -> None:
        self._sorted, self.order = choices.sort(stable=True)
        self._count = count

    @cached_property
    def choices(self) -> Tensor:
        return self._sorted.clamp(max=self._count - 1)

    @cached_property
    def ends(self) -> Tensor:
        each = torch.arange(self._count, device=self._sorted.device)
        return torch.searchsorted(self._sorted, each, right=True, out_int32=True)

    @cached_property
    def bounds(self) -> list[int]:
        """It waits for the device."""
        return [0, *self.ends.tolist()]

    def unsorted(self, rows: Tensor) -> Tensor:
        return torch.empty_like(rows).index_copy_(0, self.order, rows)


class Stack:
    """Matrices of one shape. If they are alike in all else, they move into one tensor, and are views of it."""

    def __init__(self, matrices: Sequence[TorchMatrix]) -> None:
        self._matrices, first = matrices, matrices[0]
        self._weight: Tensor | QuantizedWeight | None = None
        # grouped_mm takes only rows that start on 16 bytes.
        if len(set(map(_kind, matrices))) > 1 or not _kind(first) or first.outputs % 8 or first.weight.shape[1] % 8:
            return
        biases = [each.bias for each in matrices if each.bias is not None]
        self._bias = _gathered(biases) if biases else None
        weights: list[Any] = [each.weight for each in matrices]
        self._weight = _gathered(weights) if isinstance(first.weight, Tensor) else _gathered_blocks(weights)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # their old memory is in pieces too small for the next stack

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        """`x` is sorted as `groups` says."""
        if self._weight is None:
            return self._one_by_one(x, groups)
        weight, (count, outputs, inputs) = self._weight, self._weight.shape
        at_once = max(1, most_items(x.device) // (outputs * inputs))
        if isinstance(weight, QuantizedWeight):
            out = self._widening(weight, weight.placed(x, weight.dtype, groups.choices), groups, at_once)
        elif 2 * len(x) <= min(at_once, count):  # grouped_mm waits for most devices, and tries every matrix
            out = _each_times(cast(x, weight.dtype), weight.index_select(0, groups.choices))
        else:
            out = functional.grouped_mm(cast(x, weight.dtype), weight.mT, offs=groups.ends)
        return out if self._bias is None else out + self._bias.index_select(0, groups.choices)

    def _widening(self, weight: QuantizedWeight, x: Tensor, groups: Groups, at_once: int) -> Tensor:
        """A matrix for each row, or each matrix once, whichever is fewer."""
        count = len(self._matrices)
        if len(x) <= count:
            runs = zip(x.split(at_once), groups.choices.split(at_once), strict=True)
            return joined([_each_times(own, weight.widened(choices, x.dtype)) for own, choices in runs], 0)
        out = x.new_empty(len(x), weight.shape[1])
        for first in range(0, count, at_once):
            run = slice(first, min(first + at_once, count))
            if (start := groups.bounds[run.start]) < (stop := groups.bounds[run.stop]):
                ends = groups.ends[run] - start
                out[start:stop] = functional.grouped_mm(x[start:stop], weight.widened(run, x.dtype).mT, offs=ends)
        return out

    def _one_by_one(self, x: Tensor, groups: Groups) -> Tensor:
        out = x.new_zeros(len(x), self._matrices[0].outputs, dtype=torch.float32)
        for matrix, (start, stop) in zip(self._matrices, pairwise(groups.bounds), strict=True):
            if start < stop:
                out[start:stop] = matrix(x[start:stop])
        return out


def _each_times(x: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(weights, x[:, :, None])[:, :, 0]


def _kind(matrix: TorchMatrix) -> object:
    """None for one that cannot be stacked."""
    weight, has_bias = matrix.weight, matrix.bias is not None
    if isinstance(weight, Tensor):
        return weight.dtype, has_bias
    return (weight.quant_format, has_bias) if weight.order is None else None


def _gathered(tensors: Sequence[Tensor]) -> Tensor:
    """Their stack, of which they become views."""
    with torch.inference_mode(tensors[0].is_inference()):
        stack = torch.stack(list(tensors))
        for tensor, view in zip(tensors, stack, strict=True):
            tensor.data = view
    return stack


def _gathered_blocks(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    names = "codes", "scales", "zeros", "factors", "input_scales"
    planes: dict[str, Any] = {
        name: _gathered([getattr(each, name) for each in weights])
        for name in names
        if getattr(weights[0], name) is not None
    }
    return replace(weights[0], shape=(len(weights), *weights[0].shape), **planes)
