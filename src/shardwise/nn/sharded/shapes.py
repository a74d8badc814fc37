"""Rules for operations that rearrange values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.nn.cuts import Cut, divide, span_of
from shardwise.nn.sharded.operands import aligned, argument
from shardwise.nn.sharded.tensor import Rule, Sharded, shape_of


def _shape(x: Sharded, _func: Any, args: Any, kwargs: Any) -> Any:
    dim = argument(args, kwargs, 1, "dim")
    return torch.Size(shape_of(x)) if dim is None else shape_of(x)[dim]


def _shape_after(func: Any, args: Any, kwargs: Any) -> list[int]:
    """Of the whole result. It raises what torch would."""
    args = tree_map_only(Tensor, lambda each: torch.empty(shape_of(each), device="meta"), args)
    return list(func(*args, **kwargs).shape)


def _own_shape(shape: Sequence[int], cuts: Sequence[Cut]) -> list[int]:
    return [len(span_of(axis, size, tuple(cuts))) for axis, size in enumerate(shape)]


def _reshape(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    """A cut moves to the new axis that begins where its own did, if that has the same size or divides as evenly."""
    if x is not args[0] or any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return None
    old, new, cuts = shape_of(x), _shape_after(func, args, kwargs), list[Cut]()
    starts = {math.prod(new[:axis]): axis for axis, size in enumerate(new) if size > 1}
    for was in dict.fromkeys(cut.axis for cut in x.cuts):
        before = [cut for cut in x.cuts if cut.axis == was]
        if (axis := starts.get(math.prod(old[:was]))) is None or 0 in new:
            return None
        if new[axis] == old[was]:
            cuts += [cut.on(axis) for cut in before]
            continue
        after = divide(axis, new[axis], [cut.line for cut in before], evenly=True)
        if old[was] % math.prod(cut.line.size for cut in before) or len(after) < len(before) or x.is_weight:
            return None
        cuts += after
    return Sharded.of(x.reshape(_own_shape(new, cuts)), tuple(cuts), x.streams)


def _expand(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    new = _shape_after(func, args, kwargs)
    cuts = tuple(cut.on(cut.axis + len(new) - x.ndim) for cut in x.cuts)
    return Sharded.of(x.expand(_own_shape(new, cuts)), cuts, x.streams)


def _permute(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    order = func(torch.empty(list(range(x.ndim)), device="meta"), *args[1:], **kwargs).shape  # sizes name the axes
    return Sharded.of(func(*args, **kwargs), tuple(cut.on(order.index(cut.axis)) for cut in x.cuts), x.streams)


def _along(position: int, default: int | None = None) -> Rule:
    """For a function whose `dim`, at this position, is the only axis that it changes or mixes."""

    def rule(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
        dim = argument(args, kwargs, position, "dim", default)
        has_others = any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values()))
        if has_others or type(dim) is not int or any(cut.axis == dim % x.ndim for cut in x.cuts):
            return None
        return tree_map_only(Tensor, lambda each: Sharded.of(each, x.cuts, x.streams), func(*args, **kwargs))

    return rule


def _index(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    """Slices, single indices and new axes, where no cut axis is narrowed."""
    given = args[1] if isinstance(args[1], tuple) else (args[1],)
    index = [int(each) if _is_one_number(each) else each for each in given]
    if x is not args[0] or not all(type(each) in (int, slice) or each is None or each is ... for each in index):
        return None
    missing = x.ndim - sum(type(each) in (int, slice) for each in index)
    if missing < 0 or index.count(...) > 1:
        return None
    gap = index.index(...) if ... in index else len(index)
    index[gap : gap + 1] = [slice(None)] * missing
    places, sizes = [place for place, each in enumerate(index) if each is not None], shape_of(x)
    cuts = []
    for cut in x.cuts:
        place, size = places[cut.axis], sizes[cut.axis]
        if type(index[place]) is int or range(size)[index[place]] != range(size):
            return None
        cuts.append(cut.on(sum(type(each) is not int for each in index[:place])))
    for cut in x.cuts:
        index[places[cut.axis]] = slice(None)
    return Sharded.of(x[tuple(index)], tuple(cuts), x.streams)


def _is_one_number(index: Any) -> bool:
    return type(index) is Tensor and not index.ndim and index.dtype == torch.int64


def _join(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    is_stack, dim = func.__name__ == "stack", argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    axis = range(x.ndim + is_stack)[dim]
    shapes = {tuple(size for at, size in enumerate(shape_of(each)) if is_stack or at != axis) for each in args[0]}
    if len(shapes) > 1 or any(each.ndim != x.ndim for each in args[0]):
        return None
    if (found := aligned(args[0], lambda cut: is_stack or cut.axis != axis)) is None:
        return None
    cuts = tuple(cut.on(cut.axis + (is_stack and cut.axis >= axis)) for cut in found[1])
    return Sharded.of(func(found[0], axis), cuts, x.streams)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["shape", "size"], _shape),
    "numel": lambda x, *_: math.prod(shape_of(x)),
    "__len__": lambda x, *_: shape_of(x)[0],
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["transpose", "permute", "t", "T", "mT"], _permute),
    **dict.fromkeys(["softmax", "log_softmax", "narrow"], _along(1)),
    **dict.fromkeys(["chunk", "split"], _along(2, 0)),
    **dict.fromkeys(["cat", "stack"], _join),
    **{"repeat_interleave": _along(2), "expand": _expand, "__getitem__": _index},
}
