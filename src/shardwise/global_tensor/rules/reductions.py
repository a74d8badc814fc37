"""Rules for reductions and for torch's loss functions."""

from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.global_tensor.checks import check_same_op
from shardwise.global_tensor.collectives import all_reduce
from shardwise.global_tensor.fallback import known_whole, on_full_tensors, plain
from shardwise.global_tensor.metrics import metrics
from shardwise.global_tensor.op_call import NoRule, OpCall, Rule, own_rows
from shardwise.global_tensor.partial_loss import Form, as_partial
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.rules.pointwise import pointwise
from shardwise.global_tensor.rules.shapes import along, axes_of, without_axes
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.tensor import from_local, placement_of, to_local

_POINTWISE_LOSSES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "hinge_embedding_loss", "margin_ranking_loss"),
)
_OTHER_LOSSES = [name for name in vars(functional) if name.endswith("_loss") and name not in _POINTWISE_LOSSES]


def _over_replicas(own: Tensor, rows: BatchShard, operation: str) -> Tensor:
    if rows.group is None:
        return plain(own)
    check_same_op(rows.groups, operation, own.shape)
    return all_reduce(rows.group, plain(own))


def _finished(total: Tensor, count: Any, rows: BatchShard, shape: list[int], dtype: torch.dtype | None = None) -> Any:
    """The sum over every replica's rows of a tensor of this shape, or with a count the mean."""
    result = (total if count is None else total / count).to(dtype or total.dtype)
    if rows.group:
        metrics.note(result, is_total=count is None)
        if count is None and not scope.is_in_model and not result.requires_grad:
            metrics.note_rows()
    if not rows.is_local_batch:
        return result
    if count is not None:
        safe = None if count else (total * 0).to(result.dtype)
        return as_partial(result, Form(float(count), copies=rows.holders), value=safe)
    others = [size for axis, size in enumerate(shape) if axis != rows.axis]
    sizes = {rows.size * prod(some) for length in range(len(others) + 1) for some in combinations(others, length)}
    return as_partial(result, Form(copies=rows.holders), frozenset({scope.batch.rows, *sizes}))


def _sum_or_mean(call: OpCall) -> Any:
    call.require_one_part()
    x, rows, dim = call.x, call.placement, call.argument(1, "dim", call.kwargs.get("axis"))
    axes = list(range(x.ndim)) if dim is None else axes_of(dim, x.ndim)
    if x.ndim and rows.axis not in axes:
        return without_axes(call.run(), call, axes)
    if call.name == "mean" and not x.is_floating_point():
        raise NoRule
    dtype = call.kwargs.get("dtype") or (x.dtype if x.is_floating_point() else None)
    wide = torch.promote_types(dtype, torch.float32) if dtype and dtype.is_floating_point else dtype
    known = known_whole(x)  # as of a batch, so that one rank alone may count its tokens
    keeps = call.argument(2, "keepdim", call.kwargs.get("keepdims", False))
    total = (known.whole if known else x).sum(axes, keeps, dtype=wide)
    total = total if known else _over_replicas(total, rows, call.name)
    shape = rows.whole_shape(x.shape)
    return _finished(total, prod(shape[each] for each in axes) if call.name == "mean" else None, rows, shape, dtype)


def _extreme(call: OpCall) -> Any:
    return pointwise(call) if isinstance(call.argument(1, "other"), Tensor) else along(1)(call)


def _reduced(losses: Tensor, call: OpCall, rows: BatchShard, own_count: Tensor | None = None) -> Any:
    reduction, shape = call.kwargs["reduction"], rows.whole_shape(losses.shape)
    if reduction == "none":
        return from_local(losses, rows)
    total = _over_replicas(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)), rows, call.name)
    count: Any = {"sum": None, "mean": prod(shape), "batchmean": prod(shape[:1])}[reduction]
    if own_count is not None and (count is not None or rows.is_local_batch):
        counted = _over_replicas(own_count, rows, call.name)
        if count is None:  # the sum may yet be divided by it
            scope.batch.counts.add(float(counted))
        else:
            count = counted
    return _finished(total, count, rows, shape, losses.dtype)


def _unreduced(call: OpCall) -> OpCall:
    options = call.kwargs
    is_old_style = options.get("size_average") is not None or options.get("reduce") is not None
    if is_old_style or options.get("reduction") not in ("none", "sum", "mean", "batchmean"):
        raise NoRule
    return replace(call, kwargs=options | {"reduction": "none"})


def _pointwise_loss(call: OpCall) -> Any:
    if call.kwargs.get("weight") is not None and "entropy" not in call.name:  # those divide by the weights' sum
        return _other_loss(call)
    rows, back = call.placement, call.x.ndim - call.placement.axis
    losses = _unreduced(call).run(lambda each: own_rows(each, back, rows) if back else each)
    return _reduced(losses, call, rows.on(losses.ndim - back))


def _over_classes(call: OpCall) -> Any:
    scores, target = call.args[:2]
    if call.placement.axis or scores.ndim < 2 or not target.ndim:
        return _other_loss(call)
    own = [own_rows(each, each.ndim, call.placement, broadcasts=False) for each in (scores, target)]
    losses = call.func(*own, **_unreduced(call).kwargs)
    if target.is_floating_point():
        return _reduced(losses, call, call.placement)
    is_counted, weight = own[1] != call.kwargs["ignore_index"], call.kwargs["weight"]
    count = is_counted.sum() if weight is None else weight[own[1][is_counted]].sum()
    return _reduced(losses, call, call.placement, count)


def _other_loss(call: OpCall) -> Any:
    """It runs on whole tensors. Those such as CTC give one value for each example."""
    tensors = [each for each in (*call.args, *call.kwargs.values()) if placement_of(each)]
    if not call.placement.is_local_batch or call.kwargs.get("reduction") not in ("sum", "mean"):
        raise NoRule
    loss, rows = to_local(on_full_tensors(call, tensors)), call.placement
    if call.kwargs["reduction"] == "mean":
        return as_partial(loss, Form(rows.size, copies=rows.holders))
    return as_partial(loss, Form(copies=rows.holders), frozenset({scope.batch.rows, rows.size}))


def _cosine_similarity(call: OpCall) -> Any:
    ndim = max(each.ndim for each in call.args[:2])
    back, axes = call.x.ndim - call.placement.axis, axes_of(call.argument(2, "dim", 1), ndim)
    if ndim - back in axes:
        raise NoRule
    result = call.run(lambda each: own_rows(each, back, call.placement))
    return from_local(result, call.placement.on(ndim - back - (axes[0] < ndim - back)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["sum", "mean"], _sum_or_mean),
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(["amax", "amin", "argmax", "argmin", "any", "all", "var", "std", "logsumexp", "prod"], along(1)),
    **dict.fromkeys(["var_mean", "std_mean", "count_nonzero", "nansum", "nanmean", "median"], along(1)),
    **dict.fromkeys(["norm", "linalg_vector_norm", "linalg_norm"], along(2)),
    **dict.fromkeys(_OTHER_LOSSES, _other_loss),
    **dict.fromkeys(_POINTWISE_LOSSES, _pointwise_loss),
    **dict.fromkeys(["cross_entropy", "nll_loss"], _over_classes),
    "cosine_similarity": _cosine_similarity,
}
