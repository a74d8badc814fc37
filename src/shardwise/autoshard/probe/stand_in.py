"""Seeded low-rank weights. They keep a 70B model small, and unlike real ones they are never zero."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardwise.global_tensor.slicing import take
from shardwise.global_tensor.torch_ops import METADATA, name_of
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.module_tree import copy_structure, replace_tensors

_RANK = 16
_POOL = 2_000_003  # a prime, so that rows don't repeat when it is tiled
_ABOUT_ITSELF = METADATA | {
    *("shape", "size", "numel", "stride", "requires_grad", "grad", "is_contiguous", "__len__", "__hash__", "new_tensor")
}
_SAME_VALUES = {"to", "type", "type_as", "float", "contiguous", "detach", "data"}


@dataclass(frozen=True)
class Use:
    name: str
    kind: Literal["product", "lookup", "other"]
    operand: Tensor | None = None  # what it multiplied, or the ids
    result: Tensor | None = None
    axes: tuple[int, int] | None = None  # of a product: the weight's input and output axes
    channels: int = -1  # the axis of the operand that a product sums over


OBSERVER: ContextVar[Callable[[Use], None]] = ContextVar("observer", default=lambda use: None)


@functools.cache
def _pool() -> Tensor:
    return torch.randn(_POOL, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def noise(shape: Sequence[int], *key: object) -> Tensor:
    """Normal values that depend only on the key. Don't write to them."""
    count, start = math.prod(shape), zlib.crc32(repr(key).encode()) % (_POOL // 2)
    pool = _pool() if start + count <= _POOL else _pool().repeat(2 + count // _POOL)
    return pool[start : start + count].view(tuple(shape))


@dataclass(frozen=True)
class Factors:
    """weight[i, j, ...] is the sum over r of gain[r] * matrices[0][i, r] * matrices[1][j, r] * ..."""

    name: str
    whole_shape: tuple[int, ...]
    axes: tuple[int, ...]  # which of the whole weight's axes each matrix stands for
    matrices: tuple[Tensor, ...]
    gain: Tensor | float = _RANK**-0.5

    def reordered(self, order: Sequence[int]) -> "Factors":
        return replace(self, axes=tuple(self.axes[i] for i in order), matrices=tuple(self.matrices[i] for i in order))


class StandIn(Tensor):
    """Products and look-ups use the factors. Any other use makes the whole tensor."""

    factors: Factors

    @staticmethod
    def of(factors: Factors) -> "StandIn":
        shape = [len(matrix) for matrix in factors.matrices]
        # NaN, so that a use which gets past __torch_function__ fails the check.
        tensor = Tensor._make_subclass(StandIn, torch.full((), math.nan, dtype=torch.float32).expand(shape))
        tensor.factors = factors
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _SAME_VALUES and isinstance(args[0], StandIn):
            return args[0]
        if name in _ABOUT_ITSELF or name in _SAME_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        result = _HANDLERS[name](*args, **kwargs) if name in _HANDLERS else NotImplemented
        if result is NotImplemented:
            args, kwargs = tree_map_only(StandIn, _made_whole, (args, kwargs))
            return func(*args, **kwargs)
        return result


def with_stand_ins(skeleton: nn.Module) -> nn.Module:
    """A float32 copy. Buffers keep their values, where they have any."""

    def stand_in(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.clone()
        if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
            return tensor.to(torch.float32, copy=True)
        if tensor.ndim < 2 or not isinstance(tensor, nn.Parameter):
            return 1 + noise(tensor.shape, name).tanh() / 2  # positive, as a variance must be
        matrices = tuple(noise((size, _RANK), name, axis) for axis, size in enumerate(tensor.shape))
        return StandIn.of(Factors(name, tuple(tensor.shape), tuple(range(tensor.ndim)), matrices))

    return replace_tensors(copy_structure(skeleton, share_configs=False), stand_in)


def take_part(tensor: Tensor, axis: int, ranges: Ranges) -> Tensor:
    if not isinstance(tensor, StandIn):
        return take(tensor, axis, ranges)
    matrices = list(tensor.factors.matrices)
    matrices[axis] = take(matrices[axis], 0, ranges)
    return StandIn.of(replace(tensor.factors, matrices=tuple(matrices)))


def _made_whole(weight: StandIn) -> Tensor:
    factors = weight.factors
    OBSERVER.get()(Use(factors.name, "other"))
    *outer, last = factors.matrices
    return _outer(outer) * factors.gain / math.sqrt(math.prod(factors.whole_shape[1:])) @ last.T


def _outer(matrices: Sequence[Tensor]) -> Tensor:
    """[a, rank], [b, rank], ... -> [a, b, ..., rank]"""
    return functools.reduce(lambda product, matrix: product.unsqueeze(-2) * matrix, matrices)


def _matmul(x: Any, weight: Any) -> Any:
    if isinstance(x, StandIn) or len(weight.factors.axes) > 3:
        return NotImplemented
    factors = weight.factors
    *batch, inputs, outputs = factors.matrices
    # Gradients stop at each product, so that they show only what a region's own channels need.
    inner = (x.detach().float() @ inputs) * (factors.gain / factors.whole_shape[factors.axes[-2]] ** 0.5)
    result = (inner * batch[0].unsqueeze(1) if batch else inner) @ outputs.T
    OBSERVER.get()(Use(factors.name, "product", x, result, factors.axes[-2:]))
    return result


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(input, StandIn) or not isinstance(weight, StandIn):
        return NotImplemented
    product = _matmul(input, _transpose(weight))
    return product if bias is None else product + bias


def _addmm(bias: Any, x: Any, weight: Any, **scales: Any) -> Any:
    is_plain = isinstance(weight, StandIn) and not isinstance(x, StandIn) and not scales
    return _matmul(x, weight) + bias if is_plain else NotImplemented


def _convolution(
    convolve: Any, axes: tuple[int, int], input: Any, weight: Any, bias: Any = None, *rest: Any, **options: Any
) -> Any:
    """A product over the channels. `axes` are the weight's input and output axes."""
    groups = rest[3] if len(rest) > 3 else options.get("groups", 1)
    if isinstance(input, StandIn) or not isinstance(weight, StandIn) or groups != 1:
        return NotImplemented
    factors = weight.factors
    # A single filter that each channel passes through mixes none. A layer with no channels must fail as real ones do.
    if factors.axes != tuple(sorted(factors.axes)) or factors.whole_shape[:2] == (1, 1) or not weight.numel():
        return NotImplemented
    inputs, outputs = (factors.matrices[axis] for axis in axes)
    kernel = _outer([inputs, *factors.matrices[2:]]).movedim(-1, axes[1])  # with _RANK outputs
    scale = factors.gain / math.sqrt(math.prod(factors.whole_shape) / factors.whole_shape[axes[1]])
    channels = 1 - weight.ndim
    inner = convolve(input.detach().float(), kernel * scale, None, *rest, **options).movedim(channels, -1)
    result = (inner @ outputs.T).movedim(-1, channels).contiguous()
    OBSERVER.get()(Use(factors.name, "product", input, result, axes, channels))
    return result if bias is None else result + bias.view(len(outputs), *[1] * (weight.ndim - 2))


def _embedding(input: Tensor, weight: Any, *_: Any, **options: Any) -> Any:
    if options.get("max_norm") is not None:
        return NotImplemented
    rows, columns = weight.factors.matrices
    result = (functional.embedding(input, rows) * weight.factors.gain) @ columns.T
    OBSERVER.get()(Use(weight.factors.name, "lookup", input, result))
    return result


def _transpose(input: StandIn, dim0: int = -2, dim1: int = -1) -> StandIn:
    order = list(range(len(input.factors.axes)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return StandIn.of(input.factors.reordered(order))


def _one_expert(weight: Any, index: Any) -> Any:
    is_single = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
    if not is_single or not isinstance(weight, StandIn) or len(weight.factors.axes) != 3:
        return NotImplemented
    factors = weight.factors
    return StandIn.of(replace(factors.reordered([1, 2]), gain=factors.gain * factors.matrices[0][index]))


_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["transpose", "t", "T", "mT"], _transpose),
    **{f"conv{n}d": partial(_convolution, getattr(torch, f"conv{n}d"), (1, 0)) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(_convolution, getattr(torch, f"conv_transpose{n}d"), (0, 1)) for n in (1, 2, 3)},
    "linear": _linear,
    "addmm": _addmm,
    "embedding": _embedding,
    "__getitem__": _one_expert,
}
