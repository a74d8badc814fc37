"""The ATen operations that a program may have, as JAX functions.

Most are torchax's. It has many more, but some of those ignore an argument, so only the listed ones are taken.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.autoshard.worker.xla import windows
from shardwise.autoshard.worker.xla.arrays import for_jax, jax_dtype
from shardwise.tensors.dtypes import dtype_name

# By how their operands are converted first, since torch and JAX promote types differently.
_AS_THEY_ARE = """
    alias amax amin any argmax argmin bmm clone constant_pad_nd expand flip gather index isinf isnan logical_and
    logical_not logical_or logical_xor max min mm permute repeat scatter scatter_add select select_scatter slice
    split_with_sizes squeeze unsqueeze view where
"""
_IN_RESULTS_DTYPE = """
    _log_softmax _softmax abs add atan avg_pool2d bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clamp cos
    cumsum div erf exp expm1 floor fmod gelu hardtanh leaky_relu linalg_vector_norm log log10 log1p log2 maximum mean
    minimum mul native_layer_norm neg pow prod reciprocal relu remainder round rsqrt sigmoid sign sin sqrt sub sum
    tanh trunc var
"""
_IN_COMMON_DTYPE = "eq ge gt le lt ne"
_ABOUT_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def _import_torchax() -> dict[Any, Any]:
    """It names operations and overloads that torch has dropped. Each gets a stand-in that no program can have."""

    def tolerant(usual: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def find(owner: Any, name: str) -> Any:
            try:
                return usual(owner, name)
            except AttributeError:
                if name[:2] == "__" or not sys._getframe(1).f_globals["__name__"].startswith("torchax"):
                    raise
                return torch.ops.aten.record_stream if isinstance(owner, _OpNamespace) else None

        return find

    with ExitStack() as patches:
        for kind in (_OpNamespace, OpOverloadPacket):
            patches.enter_context(mock.patch.object(kind, "__getattr__", tolerant(kind.__getattr__)))
        from torchax.ops import jaten, ops_registry  # noqa: F401
    return dict(ops_registry.all_aten_ops)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc" and jnp.issubdtype(dtype := jnp.result_type(x, y), jnp.integer):
        return lax.div(*jnp.broadcast_arrays(jnp.asarray(x, dtype), jnp.asarray(y, dtype)))
    return x // y if rounding_mode == "floor" else jnp.trunc(x / y) if rounding_mode else x / y


def _power(x: Any, y: Any) -> Any:
    if isinstance(y, jax.Array) and jnp.issubdtype(y.dtype, jnp.signedinteger):  # a fraction is cut to 0
        return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, jnp.power(x, jnp.abs(y)))
    return jnp.power(x, y)


def _product_added(x: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    product = left @ right if alpha == 1 else alpha * (left @ right)
    return product + (x if beta == 1 else beta * x) if beta else product


def _put(x: Any, indices: list[Any], values: Any, accumulate: bool) -> Any:
    if is_mask(indices[0]):
        mask = jnp.expand_dims(indices[0], range(indices[0].ndim, x.ndim))
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    place = x.at[tuple(slice(None) if each is None else each for each in indices)]
    return place.add(values) if accumulate else place.set(values)


def _sort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Any, Any]:
    """Always stable, so that every device orders ties alike."""
    order = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(x: Any, count: int, dim: int, largest: bool, _: bool) -> tuple[Any, ...]:
    return tuple(lax.slice_in_dim(each, 0, count, axis=dim) for each in _sort(x, dim, largest))


def _variance(x: Any, dim: Any, correction: Any = None, keepdim: bool = False) -> Any:
    return jnp.var(x, dim or None, ddof=1 if correction is None else correction, keepdims=keepdim)


# Where torchax's has no such case, or gives another result than torch's.
_OURS: dict[str, Callable[..., Any]] = {
    "_to_copy": lambda x: x,
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "addmm": _product_added,
    "as_strided": lambda x, *_: x,
    "avg_pool2d": windows.average,
    "convolution": windows.convolve,
    "lift_fresh_copy": lambda x: x,
    "copy": lambda x, source, _: jnp.broadcast_to(source, x.shape),
    "div": _divide,
    "embedding": lambda table, ids, *_: table.at[ids].get(mode="clip"),
    "fmod": jnp.fmod,
    "index_put": _put,
    "index_select": lambda x, dim, indices: jnp.take(x, indices.ravel(), dim, mode="clip"),
    "max_pool2d_with_indices": windows.greatest,
    "pow": _power,
    "sign": lambda x: jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "slice_scatter": lambda x, part, dim, *span: x.at[(slice(None),) * (dim % x.ndim) + (slice(*span),)].set(part),
    "sort": _sort,
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "topk": _top,
    "var": _variance,
}
_FILL_VALUE = {"full": 1, "full_like": 1, "scalar_tensor": 0, "empty": None, "empty_permuted": None}  # which argument
_TORCHAX = _import_torchax()
_PROMOTED, _COMPARED = set(_IN_RESULTS_DTYPE.split()), set(_IN_COMMON_DTYPE.split())
NAMES = {*_AS_THEY_ARE.split(), *_PROMOTED, *_COMPARED, *_OURS, *_FILL_VALUE, "arange"}


def name_of(node: Node) -> str:
    return node.target._opname if isinstance(node.target, OpOverload) and node.target.namespace == "aten" else ""


def is_mask(index: Any) -> bool:
    return index is not None and dtype_name(index.dtype) in ("bool", "uint8")


def is_supported(node: Node) -> bool:
    name = name_of(node)
    args = _as_traced(node.args)
    if name == "as_strided":  # pooling restates the strides of axes of size 1
        has_same_start = node.meta["val"].storage_offset() == args[0].storage_offset()
        return bool(has_same_start and args[1] == list(args[0].shape) and _has_same_order(args[0], args[2]))
    if name == "index_put" and any(map(is_mask, args[1])):
        return len(args[1]) == 1 and args[2].numel() == 1
    if name == "view" and isinstance(args[1], torch.dtype):
        return False
    if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        return False
    return name in NAMES and not (name == "scatter" and "reduce" in node.kwargs)


def _as_traced(arguments: Any) -> Any:
    """With each node's fake tensor in its place."""
    return tree_map_only(Node, lambda each: each.meta["val"], arguments)


def _has_same_order(tensor: torch.Tensor, strides: list[int]) -> bool:
    dense = torch.empty(tensor.shape, device="meta").stride()
    return tensor.is_contiguous() and all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, dense, strides, strict=True)
    )


def apply(node: Node, args: Any, kwargs: Any) -> Any:
    """The results have the shapes and dtypes that torch gave them."""
    seen = tree_leaves((_as_traced((node.args, node.kwargs)), node.meta["val"]))
    with jax.enable_x64(any(map(_needs_64_bits, seen))):  # or Python's numbers would enter the program as float64
        return _apply(node, args, kwargs)


def _needs_64_bits(value: Any) -> bool:
    return value.itemsize > 4 if isinstance(value, torch.Tensor) else isinstance(value, int) and abs(value) >= 2**31


def _apply(node: Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    name, expected = name_of(node), node.meta["val"]
    if name == "arange":
        return jnp.asarray(for_jax(target(*args, **kwargs)))
    if name in _FILL_VALUE:
        value = 0 if (place := _FILL_VALUE[name]) is None else args[place]
        return jnp.broadcast_to(for_jax(torch.tensor(value, dtype=expected.dtype)), expected.shape)
    defaults = [each.default_value for each in target._schema.arguments if not each.kwarg_only]
    args = [list(each) if isinstance(each, list) else each for each in (*args, *defaults[len(args) :])]  # fx froze them
    kwargs = {key: value for key, value in kwargs.items() if key not in _ABOUT_STORAGE}
    if name in ("amax", "amin", "mean") and args[1:2] == [[]]:  # to torch, that is every axis
        args[1] = None
    if name in _COMPARED:
        common = torch.result_type(*_as_traced(node.args))
        args = tree_map_only(jax.Array, lambda each: each.astype(jax_dtype(common)), args)
    elif name in _PROMOTED:
        dtype = (expected[0] if isinstance(expected, tuple | list) else expected).dtype
        exact = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        args = tree_map_only(jax.Array, lambda each: each.astype(jax_dtype(exact)), args)
    function = _OURS.get(name) or (_TORCHAX.get(target) or _TORCHAX[target.overloadpacket]).func
    result = function(*args, **kwargs)
    if isinstance(expected, torch.Tensor):
        return _like(result, expected)
    return [_like(*pair) for pair in zip(result, expected, strict=True)]


def _like(result: Any, expected: torch.Tensor) -> Any:
    if jnp.shape(result) != expected.shape:
        raise ValueError(f"its result has the shape {list(jnp.shape(result))}, not {list(expected.shape)}")
    return lax.convert_element_type(result, jax_dtype(expected.dtype))
