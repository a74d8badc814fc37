"""The whole tensor's strides, by which one process decides whether `contiguous` or `reshape` gives a view or a copy.

A shard lies in memory as its whole would, so torch mostly decides the same for both. But it ignores the stride of an
axis of size 1. Where a shard has a single index of an axis, its operations are therefore repeated on the meta device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.tensor import as_local, map_tensors

_RESHAPES = {
    *("contiguous", "reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze")
}


@dataclass(frozen=True)
class WholeStrides:
    """For one tensor class. Its methods take tensors that show their local shapes."""

    key: str  # under which a shard keeps its whole's strides, where its own do not tell them
    whole_shape: Callable[[Tensor], list[int]]
    wrap_like: Callable[[Any, Tensor], Tensor]  # takes a shard, and gives other values its placement

    def on_meta(self, x: Tensor, shape: list[int] | None = None) -> Tensor:
        """The whole, without values."""
        shape = shape or self.whole_shape(x)
        return torch.empty_strided(shape, vars(x).get(self.key) or _scaled(x, shape), dtype=x.dtype, device="meta")

    def note(self, x: Tensor, whole: Tensor) -> None:
        strides = zip(_scaled(x, whole.shape), whole.stride(), whole.shape, strict=True)
        if any(ours != theirs and size > 1 for ours, theirs, size in strides):
            vars(x)[self.key] = whole.stride()

    def decides_alike(self, name: str, first: Any, shards: Sequence[Tensor]) -> bool:
        """The usual case: the single index is a batch's row, on the first axis and outermost in memory."""
        if isinstance(first, Tensor) and not (
            _is_outermost(first) and (name not in _RESHAPES or first.is_contiguous())
        ):
            return False
        return all(self.key not in vars(x) and _is_outermost(x) and not self._is_thin_further_on(x) for x in shards)

    def follow(self, results: Any, func: Any, args: Any, kwargs: Any) -> Any:
        """A rule's results, each a copy where the whole's is one, and with its axes in the same order in memory."""
        try:
            whole_args, whole_kwargs = map_tensors((args, kwargs), self.on_meta)
            wholes = func(*whole_args, **whole_kwargs)
        except Exception:  # it needs values or a device, and then gives its argument or a contiguous tensor
            return results
        remaining = iter([wholes] if isinstance(wholes, Tensor) else wholes)

        def followed(own: Tensor) -> Tensor:
            whole, values = next(remaining), own
            if not shares_memory(whole, whole_args[0]):
                values = laid_out(own, whole, copy=shares_memory(own, args[0]))
            self.note(values, whole)
            return own if values is own else self.wrap_like(own, values)

        return map_tensors(results, followed)

    def _is_thin_further_on(self, x: Tensor) -> bool:
        shape = x.shape[1:]
        return 1 in shape and any(own == 1 < size for own, size in zip(shape, self.whole_shape(x)[1:], strict=True))


def _scaled(x: Tensor, whole_shape: Sequence[int]) -> list[int]:
    """The strides that a shard would have if it grew to this shape."""
    shape, strides = x.shape, list(x.stride())
    depths = [(stride, shape[axis] > 1, -axis) for axis, stride in enumerate(strides)]
    for axis, (own, size) in enumerate(zip(shape, whole_shape, strict=True)):
        if own != size and strides[axis]:
            for outer in (other for other, depth in enumerate(depths) if depth > depths[axis]):
                strides[outer] = strides[outer] * size // max(own, 1)
    return strides


def laid_out(x: Tensor, like: Tensor, copy: bool = False) -> Tensor:
    """With its axes in memory in the order of `like`'s, and a small gap wherever that has one."""
    if like.is_contiguous():
        return x.clone(memory_format=torch.contiguous_format) if copy or not x.is_contiguous() else x
    strides, step, gapless = list(x.stride()), 1, 1
    for axis in sorted(range(x.ndim), key=torch.empty_like(like).stride):
        if like.shape[axis] > 1:
            step += 0 if like.stride(axis) == gapless else min(step, 8)
            strides[axis] = step if x.shape[axis] > 1 else strides[axis]
            step, gapless = step * x.shape[axis], like.stride(axis) * like.shape[axis]
    return x.new_empty_strided(x.shape, strides).copy_(x) if copy or strides != list(x.stride()) else x


def shares_memory(tensor: Tensor, other: Any) -> bool:
    with as_local():
        are_strided = isinstance(other, Tensor) and tensor.layout == other.layout == torch.strided
        return are_strided and tensor.untyped_storage() is other.untyped_storage()


def _is_outermost(x: Tensor) -> bool:
    """Its first axis, in memory, with no gap that torch would overlook in a single row."""
    shape, strides = x.shape[1:], x.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides[1:], strict=True))
    return not strides or strides[0] == span or (strides[0] > span != shape.numel())
