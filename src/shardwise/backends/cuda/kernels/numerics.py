"""Conversions and products that give the same results on every GPU, and in Triton's interpreter."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# The interpreter truncates to bfloat16, and multiplies its raw bits.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32, to nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def put(places: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(places, narrow(x, places.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")  # the default keeps only 10 bits
    else:
        return tl.dot(a, b, total)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def cos_and_sin(angles: tl.tensor) -> tl.tuple:
    """Within 1e-6. The library's functions inline a long path for large angles, which also needs a stack."""
    if INTERPRETED:
        return tl.cos(angles), tl.sin(angles)
    else:
        turns = libdevice.rint(angles * 0.15915494309189535)
        angles = tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, angles))  # 2 pi, in two parts
        return libdevice.fast_cosf(angles), libdevice.fast_sinf(angles)


@triton.jit
def plus_2_23(codes: tl.tensor) -> tl.tensor:
    """Bytes as float32, 2**23 too large. A true conversion runs at an eighth of this speed."""
    return (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """By way of float16, since GPUs before sm_89 have no such type."""
    bits = codes.to(tl.uint16)
    return (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """To nearest even. `x` lies within 448."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size * 512 + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    return (tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """To nearest even, as a byte with 128 for zero."""
    return ((x + 8388736.0).to(tl.int32, bitcast=True) & 0xFF).to(tl.uint8)
