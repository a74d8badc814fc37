"""Watching the plain numbers and tensors that meet a local batch's rows, since they may be made from its counts.

`(losses / len(x)).sum()` looks like a sum and is a mean. Adding those of the local batches would be wrong.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.op_call import OpCall
from shardwise.global_tensor.partial_loss import DIVISIONS
from shardwise.global_tensor.scope import is_called_by_script, scope
from shardwise.global_tensor.tensor import placement_of

_PRODUCTS = {"mul", "rmul", "multiply", "dot", "inner", "matmul", "rmatmul", "mv", "einsum"}
_IGNORED_LABEL = -100


def note_operands(call: OpCall, of_rows: bool) -> None:
    """For an operation on a local batch's rows, or else on a total of them."""
    batch, verb = scope.batch, call.verb
    is_scaling = verb in _PRODUCTS or (of_rows and verb in DIVISIONS)  # a total's divisors are followed
    if scope.has_unseen_counts:
        for each in filter(_is_plain, (*call.args, *call.kwargs.values())):
            if of_rows and isinstance(each, Tensor) and each.ndim:
                batch.counts |= _counts_in(each)
            batch.is_scaled |= is_scaling and (verb in DIVISIONS or _has_fractions(each))
    elif of_rows and is_scaling and (batch.was_counted or scope.runs_models_code):
        numbers = [each for each in call.args if isinstance(each, int | float) and each not in (0, 1)]
        if numbers and is_called_by_script():
            number = numbers[0] if verb in DIVISIONS else 1 / numbers[0]
            counts = (batch.rows, call.placement.size, call.x.numel(), *batch.counts)
            batch.is_scaled |= any(math.isclose(number, each) for each in counts)


def _is_plain(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_real = value.layout == torch.strided and not value.is_complex()
        return is_real and not value.requires_grad and not placement_of(value)
    return isinstance(value, int | float)


def _has_fractions(value: Any) -> bool:
    return bool(value.is_floating_point() and value.frac().any()) if isinstance(value, Tensor) else value % 1 != 0


def _counts_in(tensor: Tensor) -> set[float]:
    """Of a mask, weights or labels."""
    counts = {tensor.numel(), float(tensor.count_nonzero()), float(tensor.sum(dtype=torch.float64))}
    return counts | {float((tensor == _IGNORED_LABEL).logical_not().sum())} if tensor.dtype == torch.long else counts
