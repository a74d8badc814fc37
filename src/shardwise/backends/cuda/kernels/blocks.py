"""Reading the blocks of a quantized `Weight`. Its KIND is a QuantFormat's, whose traits give the constants here.

Codes are unpacked four at a time, into the bytes of a word. Each half of a block, 16 weights, is handled apart, since
that is how two codes share a byte. `cuda/planes.py` has the layout of a row.
"""

from typing import Any

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import from_fp8, narrow, permute_bytes


@triton.constexpr_function
def _trait(kind: str, name: str) -> Any:
    from shardwise.quantization.formats.registry import FORMATS  # Triton refuses a global that it cannot hash

    return getattr(FORMATS[kind], name)


@triton.constexpr_function
def _scale_codes(kind: str) -> str:
    codes = _trait(kind, "scale_codes")
    return codes.name if codes else ""


@triton.constexpr_function
def _has_table(kind: str) -> bool:
    return bool(_trait(kind, "bits") == 4 and _trait(kind, "values") is not None)


@triton.constexpr_function
def _step(kind: str) -> float:
    """All the levels of a table are whole multiples of it."""
    return 0.5 if _has_table(kind) and (_trait(kind, "values") % 1).any() else 1.0


@triton.constexpr_function
def _four_sizes(kind: str, index: int) -> int:
    """The magnitudes of four levels of a table, as the bytes of a word."""
    return int(abs(_trait(kind, "values") / _step(kind)).astype("uint8").view("int32")[index])


@triton.constexpr_function
def _first_sign(kind: str) -> int:
    """Of the first eight levels of a table. The others have the opposite one."""
    return -1 if _trait(kind, "values")[1] < 0 else 1


@triton.constexpr_function
def unit_of(kind: str) -> float:
    """A level that `load_levels` gives, times 2**70, is this fraction of its value."""
    return 2.0**-50 if kind == "fp8" else 2.0**-63


@triton.jit
def row_items(depth: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "dense":
        return depth
    else:
        return (depth // 32 * _trait(KIND, "bits") + 3) // 4 * 4


@triton.jit
def _words(starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """[rows, B, 4], from a plane of four words to a block."""
    own = first * 4 + tl.arange(0, 4 * B)[None, :]
    return tl.load(starts + own, own < 4 * blocks, 0).reshape(starts.shape[0], B, 4)


@triton.jit
def _word(starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """[rows, B, 1], from a plane of one."""
    own = first + tl.arange(0, B)[None, :]
    return tl.load(starts + own, own < blocks, 0)[:, :, None]


@triton.jit
def _narrow_fields(
    starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, WIDTH: tl.constexpr, B: tl.constexpr
) -> tl.tuple:
    """[rows, B, 4] for each half, from WIDTH planes of one word."""
    each = tl.arange(0, 4)[None, None, :]
    words = _word(starts, first, blocks, B)
    if WIDTH == 2:
        words = tl.where(each % 2 == 0, words, _word(starts + blocks, first, blocks, B))
    words >>= each // WIDTH * WIDTH
    MASK: tl.constexpr = 0x01010101 * (2 * WIDTH - 1)
    return words & MASK, (words >> 4) & MASK


@triton.jit
def _from_table(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Four levels with 128 added, from the low 16 bits. A selector of 8 or more gives a byte's sign, which is 0."""
    first = permute_bytes(_four_sizes(KIND, 0), _four_sizes(KIND, 1), codes)
    second = permute_bytes(_four_sizes(KIND, 2), _four_sizes(KIND, 3), codes ^ 0x8888)
    return -0x7F7F7F80 + (first - second if _first_sign(KIND) > 0 else second - first)


@triton.jit
def _level(words: tl.tensor, BYTE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Its bits are only moved, so the float is tiny. A true conversion would run at a quarter of the speed."""
    if KIND == "fp8":
        bits = ((words << (24 - 8 * BYTE)) >> 4) & -0x78100000
    else:
        bits = permute_bytes(words, 0, 0x4044 + (BYTE << 8))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _levels(a: tl.tensor, b: tl.tensor, BYTES: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """[rows, B, 16]: two bytes of each word of `a`, then two of `b`'s. BYTES has their places, as hexadecimal digits."""
    even = tl.join(_level(a, BYTES >> 12, KIND), _level(b, BYTES >> 4 & 3, KIND))
    odd = tl.join(_level(a, BYTES >> 8 & 3, KIND), _level(b, BYTES & 3, KIND))
    return tl.join(even, odd).reshape(a.shape[0], a.shape[1], 16)


@triton.jit
def load_levels(
    starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, KIND: tl.constexpr, B: tl.constexpr
) -> tl.tuple:
    """[rows, B, 16] for each half, from block `first` on. `starts` is [rows, 1]. See `unit_of`."""
    BITS: tl.constexpr = _trait(KIND, "bits")
    if _has_table(KIND):
        words = _words(starts, first, blocks, B)
        a, b = _from_table(words, KIND), _from_table(words >> 16, KIND)
        return _levels(a, b, 0x0202, KIND), _levels(a, b, 0x1313, KIND)
    else:
        LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
        if LOW == 8:
            a, b = _words(starts, first, blocks, B), _words(starts + 4 * blocks, first, blocks, B)
        elif LOW == 4:
            words = _words(starts, first, blocks, B)
            a, b = words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F
        else:
            a, b = _narrow_fields(starts, first, blocks, 2, B)
        if BITS > LOW:
            high_a, high_b = _narrow_fields(starts + LOW * blocks, first, blocks, BITS - LOW, B)
            a, b = a | high_a << LOW, b | high_b << LOW
        return _levels(a, a, 0x0123, KIND), _levels(b, b, 0x0123, KIND)


@triton.jit
def _float16_at(items: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (items >> (16 * INDEX)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _ggml_scales(items: tl.tensor, SCALES: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    """With the mins. See quantization/formats/ggml.py."""
    first, mins = _float16_at(items, 0), tl.zeros(items.shape, tl.float32)
    if SCALES == "float16_min":
        scales, mins = first, -_float16_at(items, 1)
    elif SCALES == "k_scale":
        scales = first * (items >> 16).to(tl.int8)
    elif SCALES == "k_pair":
        scales = first * (items >> (16 + 8 * HALF)).to(tl.int8)
    elif SCALES == "k_min":
        scales, mins = first * (items >> 32).to(tl.int8), _float16_at(items, 1) * (items >> 40).to(tl.int8)
    else:
        both = (items >> (32 + 8 * HALF)).to(tl.uint8)
        scales, mins = first * (both & 15), _float16_at(items, 1) * (both >> 4)
    return scales, mins


@triton.jit
def _half_scales(items: tl.tensor, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    SCALES: tl.constexpr = _scale_codes(KIND)
    mins = tl.zeros(items.shape, tl.float32)
    if SCALES == "":
        scales = items.to(tl.float32)
    elif SCALES == "e8m0":
        scales = (items.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif SCALES == "e4m3_pair":
        scales = from_fp8((items >> (8 * HALF)) & 0xFF)
    else:
        scales, mins = _ggml_scales(items, SCALES, HALF)
    return scales * _step(KIND), mins


@triton.jit
def load_scales(
    weight: tl.tuple,
    shift: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    blocks: tl.tensor,
    KIND: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """Zero points, and scales and mins for each half, all [rows, B]. A weight is (level - zero) * scale - min."""
    own = first + tl.arange(0, B)[None, :]
    places, held = rows[:, None] * blocks + own, own < blocks
    if weight.zeros is not None:
        zeros = tl.load(weight.zeros + shift[2] + places, held, 0).to(tl.float32)
    else:
        zeros = tl.full(places.shape, 128 if _has_table(KIND) else _trait(KIND, "zero_point"), tl.float32)
    items = tl.load(weight.scales + shift[1] + places, held, 0)
    low, low_mins = _half_scales(items, KIND, 0)
    high, high_mins = _half_scales(items, KIND, 1)
    if weight.factors is not None:
        factors = tl.load(weight.factors + shift[2] + rows)[:, None]
        low, high = low * factors, high * factors
    return zeros, (low, high), (low_mins, high_mins)


@triton.jit
def side_by_side(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of two [B, n]. Pieces that are loaded apart and joined so stay with one thread for each block."""
    return tl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1])


@triton.jit
def load_input_scales(
    weight: tl.tuple, shift: tl.tuple, first: tl.tensor, blocks: tl.tensor, HALF: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    """[B, 16]."""
    own = first * 4 + tl.arange(0, 4 * B)
    places, held, plane = weight.input_scales + shift[2] + HALF * 16 * blocks + own, own < 4 * blocks, 4 * blocks
    a, b = tl.load(places, held, 0.0).reshape(B, 4), tl.load(places + plane, held, 0.0).reshape(B, 4)
    c, d = tl.load(places + 2 * plane, held, 0.0).reshape(B, 4), tl.load(places + 3 * plane, held, 0.0).reshape(B, 4)
    return side_by_side(side_by_side(a, b), side_by_side(c, d))


@triton.jit
def load_weights(
    weight: tl.tuple,
    shift: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, K] in any format, from place `start` on."""
    starts, places = weight.items + shift[0] + rows[:, None] * row_items(depth, KIND), start + tl.arange(0, K)[None, :]
    if KIND == "dense":
        return tl.load(starts + places, places < depth, 0.0).to(DTYPE)
    else:
        levels = load_levels(starts, start // 32, depth // 32, KIND, K // 32)
        zeros, scales, mins = load_scales(weight, shift, rows, start // 32, depth // 32, KIND, K // 32)
        low = _scaled(levels[0], zeros, scales[0], mins[0], KIND)
        high = _scaled(levels[1], zeros, scales[1], mins[1], KIND)
        if weight.input_scales is not None:
            low *= load_input_scales(weight, shift, start // 32, depth // 32, 0, K // 32)[None, :, :]
            high *= load_input_scales(weight, shift, start // 32, depth // 32, 1, K // 32)[None, :, :]
        return tl.join(narrow(low, DTYPE), narrow(high, DTYPE)).permute(0, 1, 3, 2).reshape(rows.shape[0], K)


@triton.jit
def _scaled(levels: tl.tensor, zeros: tl.tensor, scales: tl.tensor, mins: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    UNIT: tl.constexpr = unit_of(KIND) * 2.0**50
    return (levels * 2.0**120 - (zeros * UNIT)[:, :, None]) * (scales * (1 / UNIT))[:, :, None] - mins[:, :, None]
