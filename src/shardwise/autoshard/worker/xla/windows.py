"""Convolution and pooling, with the arguments of ATen's. torchax's are wrong in places, mostly at the far edges."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardwise.tensors.dtypes import Array


def convolve(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Any:
    kernel = weight.shape[2:]
    stride, padding, dilation, extra = (_by_axis(each, len(kernel)) for each in (stride, padding, dilation, extra))
    before, after, spacing = padding, padding, None
    if transposed:  # the plain one, of inputs that are spread out and a kernel that is turned round
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), range(2, x.ndim))
        before = [apart * (size - 1) - cut for apart, size, cut in zip(dilation, kernel, padding, strict=True)]
        after, spacing, stride = np.add(before, extra).tolist(), stride, [1] * len(kernel)
    edges = list(zip(before, after, strict=True))
    out = lax.conv_general_dilated(x, weight, stride, edges, spacing, dilation, feature_group_count=groups)
    return out if bias is None else out + bias.reshape(-1, *[1] * len(kernel))


def average(
    x: Any, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, counts_padding: bool, divisor: int | None
) -> Any:
    axes = _Axis.pair(x, kernel, stride, padding, [1], ceil_mode)
    counts = [(axis.places < axis.length + axis.pad if counts_padding else axis.is_inside).sum(1) for axis in axes]
    sums = _reduced(x, 0, lax.add, axes)
    return lax.div(sums, jnp.broadcast_to(np.asarray(divisor or np.outer(*counts), x.dtype), sums.shape))


def greatest(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> tuple[Any, Any]:
    """And where each is. XLA drops the search for that unless it is used."""
    axes = _Axis.pair(x, kernel, stride, padding, dilation, ceil_mode)
    rows, columns = (axis.without_padding for axis in axes)
    places = (rows[:, None, :, None] * x.shape[-1] + columns[:, None]).reshape(len(rows), len(columns), -1)
    best = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])[..., places].argmax(-1, keepdims=True)
    found = jnp.where(best == np.arange(places.shape[-1]), places, 0).sum(-1)
    return _reduced(x, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf, lax.max, axes), found


class _Axis(NamedTuple):
    length: int
    size: int
    step: int
    pad: int
    apart: int
    ceil_mode: bool

    @staticmethod
    def pair(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list["_Axis"]:
        """The last two of `x`."""
        sizes = (_by_axis(each, 2) for each in (kernel, stride or kernel, padding, dilation, [ceil_mode]))
        return list(map(_Axis, x.shape[-2:], *sizes))

    @property
    def places(self) -> Array:
        """[windows, size]. With `ceil_mode` the last window may overhang, but none starts past the end."""
        last = self.length + self.pad - self.apart * (self.size - 1) - 1
        starts = np.arange(-self.pad, min(self.length, last + (self.step if self.ceil_mode else 1)), self.step)
        return starts[:, None] + self.apart * np.arange(self.size)

    @property
    def is_inside(self) -> Array:
        return (self.places >= 0) & (self.places < self.length)

    @property
    def without_padding(self) -> Array:
        """A window's first real place stands in for those outside."""
        firsts = np.take_along_axis(self.places, self.is_inside.argmax(1, keepdims=True), 1)
        return np.where(self.is_inside, self.places, firsts)


def _reduced(x: Any, neutral: float, join: Any, axes: list[_Axis]) -> Any:
    every = [_Axis(length, 1, 1, 0, 1, False) for length in x.shape[:-2]] + axes
    _, sizes, steps, _, dilation, _ = zip(*every, strict=True)
    edges = [(0, 0)] * (x.ndim - 2) + [(each.pad, max(0, int(each.places.max()) + 1 - each.length)) for each in axes]
    return lax.reduce_window(x, np.array(neutral, x.dtype), join, sizes, steps, edges, window_dilation=dilation)


def _by_axis(sizes: list[Any], axes: int) -> list[Any]:
    return sizes * (axes // len(sizes))
