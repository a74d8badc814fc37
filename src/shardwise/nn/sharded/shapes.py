"""Rules for operations that rearrange values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.global_tensor.torch_ops import index_entries, local_index, permuted_axes
from shardwise.nn.sharded.operands import aligned, argument
from shardwise.nn.sharded.placements import Shard, shard_axis, span_of
from shardwise.nn.sharded.tensor import STRIDES, Rule, ShardedTensor, shape_of


def _shape(x: ShardedTensor, _func: Any, args: Any, kwargs: Any) -> Any:
    dim = argument(args, kwargs, 1, "dim")
    return torch.Size(shape_of(x)) if dim is None else shape_of(x)[dim]


def _layout(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    return func(STRIDES.on_meta(x), *args[1:], **kwargs)


def _shape_after(func: Any, args: Any, kwargs: Any) -> list[int]:
    """Of the whole result. It raises what torch would."""
    args = tree_map_only(Tensor, lambda each: torch.empty(shape_of(each), device="meta"), args)
    return list(func(*args, **kwargs).shape)


def _own_shape(shape: Sequence[int], shards: Sequence[Shard]) -> list[int]:
    return [len(span_of(axis, size, tuple(shards))) for axis, size in enumerate(shape)]


def _reshape(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    """A shard moves to the new axis that begins where its own did, if that has the same size or divides as evenly."""
    if x is not args[0] or any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return None
    old, new, shards = shape_of(x), _shape_after(func, args, kwargs), list[Shard]()
    starts = {math.prod(new[:axis]): axis for axis, size in enumerate(new) if size > 1}
    for was in dict.fromkeys(shard.axis for shard in x.shards):
        before = [shard for shard in x.shards if shard.axis == was]
        if (axis := starts.get(math.prod(old[:was]))) is None or 0 in new:
            return None
        if new[axis] == old[was]:
            shards += [shard.on(axis) for shard in before]
            continue
        after = shard_axis(axis, new[axis], [shard.group for shard in before], evenly=True)
        if old[was] % math.prod(shard.group.size for shard in before) or len(after) < len(before) or x.is_weight:
            return None
        shards += after
    return x.like(x.reshape(_own_shape(new, shards)), shards)


def _expand(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    new = _shape_after(func, args, kwargs)
    shards = tuple(shard.on(shard.axis + len(new) - x.ndim) for shard in x.shards)
    return x.like(x.expand(_own_shape(new, shards)), shards)


def _permute(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    order = permuted_axes(func, args, kwargs)
    return x.like(func(*args, **kwargs), [shard.on(order.index(shard.axis)) for shard in x.shards])


def _along(position: int, default: int | None = None) -> Rule:
    """For a function whose `dim`, at this position, is the only axis that it changes or mixes."""

    def rule(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
        dim = argument(args, kwargs, position, "dim", default)
        has_others = any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values()))
        if has_others or type(dim) is not int or any(shard.axis == dim % x.ndim for shard in x.shards):
            return None
        return tree_map_only(Tensor, lambda each: x.like(each), func(*args, **kwargs))

    return rule


def _index(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    """Slices, single indices and new axes, where no sharded axis is narrowed."""
    entries, sizes = index_entries(args[1]), shape_of(x)
    if x is not args[0] or not all(type(each) in (int, slice) or each is None or each is ... for each in entries):
        return None
    if (found := local_index(entries, x.ndim, {shard.axis: sizes[shard.axis] for shard in x.shards})) is None:
        return None
    index, moved = found
    return x.like(x[index], [shard.on(moved[shard.axis]) for shard in x.shards])


def _join(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    is_stack, dim = func.__name__ == "stack", argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    axis = range(x.ndim + is_stack)[dim]
    shapes = {tuple(size for at, size in enumerate(shape_of(each)) if is_stack or at != axis) for each in args[0]}
    if len(shapes) > 1 or any(each.ndim != x.ndim for each in args[0]):
        return None
    if (found := aligned(args[0], lambda shard: is_stack or shard.axis != axis)) is None:
        return None
    shards = tuple(shard.on(shard.axis + (is_stack and shard.axis >= axis)) for shard in found[1])
    return x.like(func(found[0], axis), shards)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["shape", "size"], _shape),
    **dict.fromkeys(["stride", "is_contiguous"], _layout),
    "numel": lambda x, *_: math.prod(shape_of(x)),
    "__len__": lambda x, *_: shape_of(x)[0],
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["transpose", "permute", "t", "T", "mT"], _permute),
    **dict.fromkeys(["softmax", "log_softmax", "narrow"], _along(1)),
    **dict.fromkeys(["chunk", "split"], _along(2, 0)),
    **dict.fromkeys(["cat", "stack"], _join),
    **{"repeat_interleave": _along(2), "expand": _expand, "__getitem__": _index},
}
