"""PTX instructions on the bytes and halves of int32 words, each with a plain twin for Triton's interpreter."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import INTERPRETED, narrow


@triton.jit
def permute_bytes(first: tl.tensor, second: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Each of four hexadecimal digits selects one of the eight bytes, or with 8 added, fills a byte with its sign."""
    if INTERPRETED:
        both = tl.cast(second, tl.int64) << 32 | tl.cast(first, tl.uint32).to(tl.int64)
        digits = tl.expand_dims(tl.cast(selectors, tl.int32), -1) >> 4 * tl.arange(0, 4)
        chosen = (tl.expand_dims(both, -1) >> (digits & 7) * 8).to(tl.int8) >> (digits & 8) // 8 * 7
        return tl.sum((chosen & 255) << 8 * tl.arange(0, 4), -1)
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, selectors], tl.int32, True, 1
        )


@triton.jit
def in_register(WORD: tl.constexpr) -> tl.tensor:
    """Hides that it is constant, or the assembler would copy it to a register before each use."""
    if INTERPRETED:
        return WORD
    else:
        PTX: tl.constexpr = "{ .reg .b32 a, b; mov.b32 a, %lanemask_eq; mov.b32 b, %lanemask_lt; and.b32 $0, a, b; }"
        return tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, True, 1) | WORD


@triton.jit
def dot_bytes(first: tl.tensor, second: tl.tensor, words: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the products of four int16, two each in `first` and `second`, and a word's unsigned bytes."""
    if INTERPRETED:
        total += (first << 16 >> 16) * (words & 255) + (first >> 16) * (words >> 8 & 255)
        return total + (second << 16 >> 16) * (words >> 16 & 255) + (second >> 16) * (words >> 24 & 255)
    else:
        PTX: tl.constexpr = "{ .reg .b32 t; dp2a.lo.s32.u32 t, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, t; }"
        return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [first, second, words, total], tl.int32, True, 1)


@triton.jit
def pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two float32, rounded to 16 bits. For sm_80 and later."""
    if INTERPRETED:
        low, high = narrow(low, DTYPE).to(tl.uint16, bitcast=True), narrow(high, DTYPE).to(tl.uint16, bitcast=True)
        return low.to(tl.int32) | high.to(tl.int32) << 16
    else:
        PTX: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(PTX, "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if INTERPRETED:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16,) * 2, True, 1)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def _widened(pairs: tl.tensor, HALF: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:  # the interpreter's conversion loses subnormal values
        return (pairs >> (16 * HALF) << 16).to(tl.float32, bitcast=True)
    else:
        return halves(pairs, DTYPE)[HALF].to(tl.float32)


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For sm_80 and later."""
    if INTERPRETED:
        low = _widened(a, 0, DTYPE) * _widened(b, 0, DTYPE) + _widened(c, 0, DTYPE)
        return pair(low, _widened(a, 1, DTYPE) * _widened(b, 1, DTYPE) + _widened(c, 1, DTYPE), DTYPE)
    else:
        PTX: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if tl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
