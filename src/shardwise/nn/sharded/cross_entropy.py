"""Cross-entropy over a vocabulary that is divided among the ranks."""

from typing import Any

import torch
from torch import Tensor

from shardwise.distributed.axis_group import AxisGroup
from shardwise.errors import InvalidArgument


def check_labels(target: Tensor, size: int, ignore_index: int) -> None:
    if (outside := target[(target != ignore_index) & ((target < 0) | (target >= size))]).numel():
        raise InvalidArgument(f"The label {int(outside[0])} is outside a vocabulary of {size}.")


def split_cross_entropy(logits: Tensor, target: Tensor, group: AxisGroup, own: range, ignore_index: int) -> Tensor:
    """Each token's loss, in at least float32. `logits` is [tokens, len(own)]."""
    is_counted = target != ignore_index
    is_own = is_counted & (target >= own.start) & (target < own.stop)
    places = (target - own.start).masked_fill(~is_own, 0).unsqueeze(1)
    losses: Tensor = _Losses.apply(logits, places, is_own, group)  # type: ignore[no-untyped-call]
    return losses.masked_fill(~is_counted, 0)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, places: Tensor, is_own: Tensor, group: AxisGroup) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        peak = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)  # all of a rank's may be masked
        masses = (logits - peak.unsqueeze(1)).exp_()
        table = logits.new_zeros(3, group.size, len(logits))
        picked = logits.gather(1, places).squeeze(1).masked_fill(~is_own, 0)
        table[:, group.index] = torch.stack([peak, masses.sum(1), picked])
        peaks, sums, picks = group.all_reduce_in_place(table)
        highest = peaks.amax(0)
        total = (sums * (peaks - highest).exp()).sum(0)
        context.group = group
        context.save_for_backward(masses, (peak - highest).exp() / total, places, is_own)
        losses: Tensor = total.log() + (highest - picks.sum(0))
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise InvalidArgument("A loss on split logits has no second derivative. Give split_loss=False to prepare.")
        masses, scales, places, is_own = context.saved_tensors
        gradient = context.group.all_reduce(gradient)  # every rank's loss depends on this rank's logits
        result: Tensor = masses * (scales * gradient).unsqueeze(1)
        return result.scatter_add_(1, places, (-gradient * is_own).unsqueeze(1)), None, None, None
