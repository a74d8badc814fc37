"""16-bit products in float32, on CPUs that have no instructions for them. PyTorch's own are ten times slower there.

It accumulates in float32 as well, so only the order of the sums changes. The kernels are replaced beneath autograd, so
backward passes gain too, and what is saved for them stays in 16 bits.
"""

import platform
import threading
import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_LEAST_ROWS = 4  # with fewer, reading the matrix takes most of the time, and widening it would add to that
_MOST_WIDENED = 1 << 22  # values of a matrix at a time
_scratch = threading.local()
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPERATIONS = ("mm", "addmm", "bmm", "baddbmm", "convolution", _ATTENTION, f"{_ATTENTION}_backward")


@cache
def slow_dtypes() -> frozenset[torch.dtype]:
    mkldnn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        return frozenset({torch.bfloat16, torch.float16})
    # With AVX-512 alone, oneDNN claims bfloat16 and emulates it.
    is_native = platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported()
    fast = {
        torch.bfloat16: is_native and mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: mkldnn._is_mkldnn_fp16_supported(),
    }
    return frozenset(dtype for dtype, is_fast in fast.items() if not is_fast)


def widen_products(*dtypes: torch.dtype) -> None:
    """For the rest of this process, if one of these is slow here."""
    if slow_dtypes() & set(dtypes):
        _library()


@cache
def _library() -> Any:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in _OPERATIONS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_run, name, kernel), "CPU", with_keyset=True)
    return library


def _widened(matrix: Tensor) -> Tensor:
    """Into memory that is kept, since new pages would cost more than the copy."""
    if matrix.stride(0) == 1 and matrix.stride(1) != 1:
        return _widened(matrix.T).T
    if len(getattr(_scratch, "values", ())) < matrix.numel():
        with torch.inference_mode(False):
            _scratch.values = torch.empty(matrix.numel(), dtype=torch.float32, device="cpu")
    wide: Tensor = _scratch.values[: matrix.numel()].view(matrix.shape).copy_(matrix.detach())
    return wide


def _run(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    first = args[name in ("addmm", "baddbmm")]
    is_thin = name != "convolution" and first.ndim > 1 and first.shape[-2] < _LEAST_ROWS
    if dtype not in slow_dtypes() or is_thin or (name.endswith("mm") and any(each.dtype != dtype for each in args[:2])):
        return kernel.call_boxed(keys, *args, **kwargs)
    if name == "mm":
        wide, columns = first.float(), max(1, _MOST_WIDENED // max(1, len(args[1])))
        products = [kernel.call_boxed(keys, wide, _widened(each)).to(dtype) for each in args[1].split(columns, 1)]
        return products[0] if len(products) == 1 else torch.cat(products, 1)
    args, kwargs = tree_map_only(Tensor, lambda each: each.float() if each.dtype == dtype else each, (args, kwargs))
    result = kernel.call_boxed(keys, *args, **kwargs)
    if name == _ATTENTION:
        return result[0].to(dtype), result[1]  # its log-sum-exp is float32 anyway
    return tree_map_only(Tensor, lambda each: each.to(dtype), result)
