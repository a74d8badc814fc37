"""Rules for operations that rearrange values, or that work along axes other than the rows'."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.op_call import NoRule, OpCall, Rule, own_rows, whole_shape
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.tensor import from_local, map_tensors, placement_of
from shardwise.global_tensor.torch_ops import permuted_axes


def _sizes(call: OpCall) -> list[int]:
    given = call.args[1:] or tuple(call.kwargs.values())
    sizes = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    if call.args[0] is not call.x or any(isinstance(each, torch.dtype) for each in sizes):
        raise NoRule
    return [int(each) for each in sizes]


def _reshaped(call: OpCall, new: list[int]) -> Any:
    """The rows move to the new axis that begins where theirs did, if each replica's shard fills whole steps of it."""
    x, rows = call.x, call.placement
    old = rows.whole_shape(x.shape)
    if new.count(-1) == 1 and (rest := -prod(new)) > 0:
        new[new.index(-1)] = prod(old) // rest
    if not new or min(new) < 1 or prod(new) != prod(old):
        raise NoRule
    outer, axis, before = prod(old[: rows.axis]), 0, 1
    is_lone = scope.batch.rows == 1 and rows.group is None  # an axis of size 1 may then be the rows'
    while axis < len(new) - 1 and (before < outer or (new[axis] == 1 and not is_lone)):
        before, axis = before * new[axis], axis + 1
    inner, step = prod(old[rows.axis + 1 :]), prod(new[axis + 1 :])
    if before != outer or any(size * inner % step for size in rows.sizes):
        raise NoRule
    moved = rows.on(axis) if inner == step else rows.resized(axis, [size * inner // step for size in rows.sizes])
    new[axis] = moved.own_size
    return from_local(x.reshape(new), moved)


def _on_meta(call: OpCall) -> list[int]:
    """The whole result's shape. It raises what torch would."""
    call.require_one_part()
    return list(call.func(torch.empty(whole_shape(call.x), device="meta"), *call.args[1:], **call.kwargs).shape)


def _unsqueeze(call: OpCall) -> Any:
    call.require_one_part()
    result, axis = call.run(), call.placement.axis
    return from_local(result, call.placement.on(axis + (call.argument(1, "dim") % result.ndim <= axis)))


def _expanded(call: OpCall, sizes: list[int]) -> Any:
    rows = call.placement
    axis = rows.axis + len(sizes) - call.x.ndim
    if axis < rows.axis or sizes[axis] not in (-1, rows.size):
        raise NoRule
    sizes[axis] = -1
    return from_local(call.x.expand(sizes), rows.on(axis))


def _repeat(call: OpCall) -> Any:
    times = _sizes(call)
    axis = call.placement.axis + len(times) - call.x.ndim
    if axis < call.placement.axis or times[axis] != 1:
        raise NoRule
    return from_local(call.run(), call.placement.on(axis))


def _like_other(call: OpCall) -> Any:
    """`view_as` and its kin, which need only the other tensor's shape."""
    own, other = call.args[0], call.argument(1, "other")
    if own is other:  # as autograd passes on an input
        return from_local(call.run(), call.placement)
    if own is not call.x:
        return (own.expand if call.name == "expand_as" else own.reshape)(whole_shape(other))
    return (_expanded if call.name == "expand_as" else _reshaped)(call, whole_shape(other))


def _transpose(call: OpCall) -> Any:
    if len(call.args) != 3:
        return _permute(call)
    result, axis = call.run(), call.placement.axis
    first, second = call.args[1] % result.ndim, call.args[2] % result.ndim
    return from_local(result, call.placement.on(second if axis == first else first if axis == second else axis))


def _permute(call: OpCall) -> Any:
    call.require_one_part()
    order = permuted_axes(call.func, call.args, call.kwargs)
    return from_local(call.run(), call.placement.on(order.index(call.placement.axis)))


def axes_of(dim: Any, ndim: int) -> list[int]:
    given = dim if isinstance(dim, list | tuple) else (dim,)
    if not given or not all(type(each) is int and -ndim <= each < ndim for each in given):
        raise NoRule
    return [each % ndim for each in given]


def without_axes(result: Any, call: OpCall, axes: Sequence[int]) -> Any:
    """Marks the results of a call that worked along `axes`, and may have dropped them."""
    rows, ndim = call.placement, call.x.ndim
    dropped = rows.on(rows.axis - sum(each < rows.axis for each in axes))
    return map_tensors(result, lambda each: from_local(each, dropped if each.ndim < ndim else rows))


def along(position: int, default: int | None = None, keyword: str = "dim") -> Rule:
    """For a function that changes or mixes only the axes that its argument at this position names."""

    def rule(call: OpCall) -> Any:
        call.require_one_part()
        axes = axes_of(call.argument(position, keyword, call.kwargs.get("axis", default)), call.x.ndim)
        if call.placement.axis in axes:
            raise NoRule
        return without_axes(call.run(), call, axes)

    return rule


def _flip(call: OpCall) -> Any:
    if len(call.args) > 2:
        raise NoRule
    return along(1, keyword="dims")(call)


def _repeat_interleave(call: OpCall) -> Any:
    call.require_one_part()
    times, rows = call.argument(1, "repeats"), call.placement
    if axes_of(call.argument(2, "dim"), call.x.ndim) != [rows.axis]:
        return from_local(call.run(), rows)
    if type(times) is not int or times < 1 or "output_size" in call.kwargs:
        raise NoRule
    return from_local(call.run(), rows.resized(rows.axis, [size * times for size in rows.sizes]))


def _pad(call: OpCall) -> Any:
    call.require_one_part()
    back = call.x.ndim - call.placement.axis
    if any(call.argument(1, "pad")[2 * back - 2 : 2 * back]):
        raise NoRule
    return from_local(call.run(), call.placement)


def _join(call: OpCall) -> Any:
    x, rows, is_stack = call.x, call.placement, call.name == "stack"
    [axis] = axes_of(call.argument(1, "dim", call.kwargs.get("axis", 0)), x.ndim + is_stack)
    # An empty cache starts as such a tensor, which cat passes over.
    given = [each for each in call.argument(0, "tensors") if is_stack or placement_of(each) or each.shape != (0,)]
    if (axis == rows.axis and not is_stack) or any(each.ndim != x.ndim for each in given):
        raise NoRule
    result = call.func([own_rows(each, x.ndim - rows.axis, rows, broadcasts=False) for each in given], axis)
    return from_local(result, rows.on(rows.axis + (is_stack and axis <= rows.axis)))


def _by_index(call: OpCall) -> Any:
    """`gather` and `scatter`, whose tensors all have the same rows."""
    x, rows = call.x, call.placement
    is_dim_last = call.name == "take_along_dim"
    if rows.axis in axes_of(call.argument(2 if is_dim_last else 1, "dim"), x.ndim):
        raise NoRule
    if call.is_in_place and call.args[0] is not x:
        raise NoRule
    return from_local(call.run(lambda each: own_rows(each, x.ndim - rows.axis, rows, broadcasts=False)), rows)


def on_last_axes(count: int) -> Rule:
    def rule(call: OpCall) -> Any:
        call.require_one_part()
        if call.x.ndim - call.placement.axis <= count:
            raise NoRule
        return from_local(call.run(), call.placement)

    return rule


def _one_hot(call: OpCall) -> Any:
    if call.argument(1, "num_classes", -1) < 0:  # it would follow from this replica's largest id
        raise NoRule
    return from_local(call.run(), call.placement)


def _unfold(call: OpCall) -> Any:
    return (along(1, keyword="dimension") if call.func is Tensor.unfold else by_example)(call)


def by_example(call: OpCall) -> Any:
    """For a function that takes each index of its first axis for an example of its own."""
    call.require_one_part()
    rows: BatchShard = call.placement
    spatial = int(call.name[-2]) if call.name[-2:] in ("1d", "2d", "3d") else 1
    if rows.axis or call.x.ndim < spatial + 2:
        raise NoRule
    return map_tensors(call.run(), lambda each: from_local(each, rows))


_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "conv", "conv_transpose")
RULES: dict[str, Rule] = {
    **dict.fromkeys(["view", "reshape"], lambda call: _reshaped(call, _sizes(call))),
    **dict.fromkeys(["flatten", "unflatten", "squeeze", "ravel"], lambda call: _reshaped(call, _on_meta(call))),
    **dict.fromkeys(["expand", "broadcast_to"], lambda call: _expanded(call, _sizes(call))),
    **dict.fromkeys(["view_as", "reshape_as", "expand_as"], _like_other),
    **dict.fromkeys(["transpose", "swapaxes", "swapdims"], _transpose),
    **dict.fromkeys(["permute", "t", "T", "mT", "movedim", "moveaxis"], _permute),
    **dict.fromkeys(["softmax", "log_softmax", "narrow", "select", "cumsum", "cumprod", "index_select"], along(1)),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "tensor_split"], along(2, 0)),
    **dict.fromkeys(["sort", "argsort", "glu"], along(1, -1)),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], _join),
    **dict.fromkeys(["gather", "take_along_dim", "scatter", "scatter_", "scatter_add", "scatter_add_"], _by_index),
    **dict.fromkeys(["tril", "triu"], on_last_axes(2)),
    **dict.fromkeys([f"{name}{n}d" for name in _POOLS for n in (1, 2, 3)], by_example),
    **dict.fromkeys(["interpolate", "group_norm", "pixel_shuffle", "prelu"], by_example),
    "view_as_complex": on_last_axes(1),
    "view_as_real": on_last_axes(0),
    "one_hot": _one_hot,
    "unbind": along(1, 0),
    "topk": along(2, -1),
    "normalize": along(2, 1),
    "roll": along(2, keyword="dims"),
    "flip": _flip,
    "unsqueeze": _unsqueeze,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "pad": _pad,
    "unfold": _unfold,
}
