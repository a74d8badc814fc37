"""Rules for a weight's shards: what optimizers, clipping and penalties do. None of these gathers it."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.checks import check_same_op
from shardwise.global_tensor.collectives import all_gather, with_backward
from shardwise.global_tensor.op_call import NoRule, OpCall, Rule, whole_shape
from shardwise.global_tensor.placements import WeightShard
from shardwise.global_tensor.rules.pointwise import CASTS, DRAWS, cast, draw, is_pointwise
from shardwise.global_tensor.scope import caller
from shardwise.global_tensor.tensor import from_local, placement_of


def _pointwise(call: OpCall) -> Any:
    x, placement = call.x, call.placement
    shape = whole_shape(x)
    if (call.is_in_place and call.args[0] is not x) or (call.name == "where" and len(call.args) < 3):
        raise NoRule

    def own(operand: Tensor) -> Any:
        if type(placement_of(operand)) is WeightShard:
            if placement_of(operand) != placement or operand.ndim != x.ndim or whole_shape(operand) != shape:
                raise NoRule
            return operand
        sizes = zip(reversed(operand.shape), reversed(shape), strict=False)
        if operand.ndim > x.ndim or any(size not in (1, whole) for size, whole in sizes):
            raise NoRule
        if operand is call.args[0] and not operand.is_contiguous():  # the result would be laid out like it
            raise NoRule
        return placement.take(operand.expand(shape)) if operand.ndim else operand

    return from_local(call.run(own), placement)


def _is_over_all(call: OpCall, position: int) -> bool:
    dim = call.argument(position, "dim")
    return dim is None and call.args[0] is call.x and not call.argument(position + 1, "keepdim")


def _sum_or_mean(call: OpCall) -> Any:
    x, placement = call.x, call.placement
    if not _is_over_all(call, 1) or (call.name == "mean" and not x.is_floating_point()):
        raise NoRule
    dtype = call.kwargs.get("dtype") or (x.dtype if x.is_floating_point() else None)
    wide = dtype and torch.promote_types(dtype, torch.float32)
    total = _twice(call, lambda each: each.sum(dtype=wide), 0)
    size = math.prod(replace(placement, keeps_shape=False).whole_shape(x.shape))
    return (total / size if call.name == "mean" else total).to(dtype or total.dtype)


def _twice(call: OpCall, reduce: Any, neutral: float) -> Tensor:
    """For a reduction that gives the same when it is applied to the shards' results."""
    placement = replace(call.placement, keeps_shape=False)
    check_same_op(placement.groups, call.name, placement.whole_shape(call.x.shape))
    own = placement.counted(call.x)
    result: Tensor = reduce(own if own.numel() else torch.cat([own.flatten(), own.new_full((1,), neutral)]))
    for group in placement.groups:
        result = reduce(all_gather(group, result.view(1), 0, [1] * group.size))
    ranks = math.prod(group.size for group in placement.groups)
    # Parallel layers differentiate the loss once, not once on each rank.
    return with_backward(result, backward=lambda gradient: gradient / ranks) if call.placement.keeps_shape else result


def _norm(call: OpCall) -> Any:
    if call.placement.is_of_stage and caller() == "torch.nn.utils.clip_grad":
        raise InvalidArgument("With pp, a rank has only its stage's gradients. Use shardwise.train.clip_grad_norm.")
    order = call.argument(1, "ord" if call.name.startswith("linalg") else "p")
    is_entrywise = call.name != "linalg_norm" or order is None
    order = 2 if order in (None, "fro") else order
    if not _is_over_all(call, 2) or not is_entrywise or isinstance(order, str) or order <= 0:
        raise NoRule
    if order == math.inf and call.x.requires_grad and torch.is_grad_enabled():  # ties would share it otherwise
        raise NoRule
    return _twice(call, lambda each: torch.linalg.vector_norm(each, order, dtype=call.kwargs.get("dtype")), 0)


def _any_or_all(call: OpCall) -> Any:
    if not _is_over_all(call, 1):
        raise NoRule
    return _twice(call, getattr(torch, call.name), call.name == "all")


def _extreme(call: OpCall) -> Any:
    x = call.x
    if len(call.args) > 1 or call.kwargs or not x.is_floating_point() or (x.requires_grad and torch.is_grad_enabled()):
        raise NoRule
    return _twice(call, getattr(torch, call.name), -math.inf if "max" in call.name else math.inf)


def _same_view(call: OpCall) -> Any:
    if len(call.args) != 2 or call.args[0] is not call.args[1]:
        raise NoRule
    return from_local(call.run(), call.placement)


def on_lists(call: OpCall) -> Any:
    """One index of a foreach or fused function's lists, which the optimizers call."""
    if call.name == "_foreach_norm":
        return [_norm(replace(call, name="linalg_vector_norm", args=(call.x, *call.args[1:])))]
    tensors = [each[0] for each in call.args if isinstance(each, list | tuple) and each and isinstance(each[0], Tensor)]
    is_known = call.name.startswith("_fused_") or is_pointwise(call.name.removeprefix("_foreach_"))
    if (
        not is_known
        or call.placement.first_of
        or any(each.ndim and placement_of(each) != call.placement for each in tensors)
    ):
        raise NoRule
    result = call.run()
    return result if call.is_in_place else [from_local(result[0], call.placement)]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(DRAWS, draw),
    **dict.fromkeys(["sum", "mean"], _sum_or_mean),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], _norm),
    **dict.fromkeys(["any", "all"], _any_or_all),
    **dict.fromkeys(["max", "min", "amax", "amin"], _extreme),
}


def rule_for_weights(call: OpCall) -> Rule | None:
    name = call.name
    if name.startswith(("_foreach_", "_fused_")):
        return on_lists
    if name == "view_as":
        return _same_view
    if call.placement.first_of:  # the other ranks' zeros must stay zeros
        return cast if name in CASTS and name not in ("ones_like", "full_like", "empty_like") else None
    return cast if name in CASTS else _RULES.get(name) or (_pointwise if is_pointwise(name) else None)
