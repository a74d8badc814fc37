"""Reading the blocks of a quantized `Weight`. Its KIND is a QuantFormat's, whose traits give the constants here.

Codes are unpacked four at a time, into the bytes of a word. Each half of a block, 16 weights, is handled apart, since
that is how two codes share a byte. `cuda/planes.py` has the layout of a row.
"""

from typing import Any

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import from_fp8
from shardwise.backends.cuda.kernels.packed import in_register, permute_bytes

_EIGHTS, _ZEROS = tl.constexpr(0x88888888 - 2**32), tl.constexpr(0x80808080 - 2**32)


@triton.constexpr_function
def _trait(kind: str, name: str) -> Any:
    from shardwise.quantization.formats.registry import FORMATS  # Triton refuses a global that it cannot hash

    return getattr(FORMATS[kind], name)


@triton.constexpr_function
def _scale_codes(kind: str) -> str:
    codes = _trait(kind, "scale_codes")
    return codes.name if codes else ""


@triton.constexpr_function
def _step(kind: str) -> float:
    """All the levels of a table are whole multiples of it."""
    return 0.5 if _trait(kind, "has_table") and (_trait(kind, "values") % 1).any() else 1.0


@triton.constexpr_function
def _four_sizes(kind: str, index: int) -> int:
    """The magnitudes of four levels of a table, as the bytes of a word."""
    return int(abs(_trait(kind, "values") / _step(kind)).astype("uint8").view("int32")[index])


@triton.constexpr_function
def _first_sign(kind: str) -> int:
    """Of the first eight levels of a table. The others have the opposite one."""
    return -1 if _trait(kind, "values")[1] < 0 else 1


@triton.constexpr_function
def has_mins(kind: str) -> bool:
    return "min" in _scale_codes(kind)


@triton.jit
def row_items(depth: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "dense":
        return depth
    else:
        return (depth // 32 * _trait(KIND, "bits") + 3) // 4 * 4


@triton.jit
def _words(
    starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, PLANE: tl.constexpr, PLANES: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    """[rows, B, 4], from one of the planes of four words to a block."""
    each = tl.arange(0, 4 * B)[None, :]
    pieces = tl.minimum(first + each // 4, blocks - 1)
    if PLANES == 2:
        pieces += (pieces & -4) + PLANE * tl.minimum(blocks - (pieces & -4), 4)
    return tl.load(starts + pieces * 4 + each % 4).reshape(starts.shape[0], B, 4)


@triton.jit
def _word(starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """[rows, B], from a plane of one."""
    own = first + tl.arange(0, B)[None, :]
    return tl.load(tl.multiple_of(starts + own, (4, 4)), own < blocks)  # or a thread would take four blocks


@triton.jit
def fetch_codes(
    starts: tl.tensor, first: tl.tensor, blocks: tl.tensor, KIND: tl.constexpr, B: tl.constexpr
) -> tl.tuple:
    """The words of each plane, from block `first` on. Past the last block, they are to be scaled by zero."""
    BITS: tl.constexpr = _trait(KIND, "bits")
    planes: tl.tuple = ()
    for plane in tl.static_range(BITS // 4):
        planes += (_words(starts, first, blocks, plane, BITS // 4, B),)
    for plane in tl.static_range(BITS // 4 * 4, BITS):
        planes += (_word(starts + plane * blocks, first, blocks, B),)
    return planes


@triton.jit
def _narrow_fields(planes: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """[rows, B, 4], from WIDTH planes of one word."""
    a, b = planes[FIRST] >> (4 * HALF), planes[FIRST + WIDTH - 1] >> (4 * HALF + 2 - WIDTH)
    words = tl.join(tl.join(a, a >> 2), tl.join(b, b >> 2)).reshape(a.shape[0], a.shape[1], 4)
    return words & 0x01010101 * (2 * WIDTH - 1)


@triton.jit
def unpack(planes: tl.tuple, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """[rows, B, 4] words, with a level in each byte."""
    BITS: tl.constexpr = _trait(KIND, "bits")
    if BITS == 8:
        words = planes[HALF]
    elif _trait(KIND, "has_table"):
        # A digit of 8 or more selects a sign, which is 0 for these bytes.
        first = permute_bytes(in_register(_four_sizes(KIND, 0)), _four_sizes(KIND, 1), planes[0] >> (16 * HALF))
        second = permute_bytes(
            in_register(_four_sizes(KIND, 2)), _four_sizes(KIND, 3), (planes[0] ^ _EIGHTS) >> (16 * HALF)
        )
        words = _ZEROS + (first - second if _first_sign(KIND) > 0 else second - first)
    elif BITS >= 4:
        words = planes[0] >> (4 * HALF) & 0x0F0F0F0F
        if BITS > 4:
            words |= _narrow_fields(planes, 1, BITS - 4, HALF) << 4
    else:
        words = _narrow_fields(planes, 0, 2, HALF)
        if BITS > 2:
            words |= _narrow_fields(planes, 2, 1, HALF) << 2
    return words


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
def fetch_scales(
    weight: tl.tuple, shift: tl.tuple, rows: tl.tensor, first: tl.tensor, blocks: tl.tensor, B: tl.constexpr
) -> tl.tuple:
    """[rows, B] items, and any zero points."""
    own = first + tl.arange(0, B)[None, :]
    places, held = rows[:, None] * blocks + own, own < blocks
    fetched: tl.tuple = (tl.load(weight.scales + shift[1] + places, held, 0),)
    if weight.zeros is not None:
        fetched += (tl.load(weight.zeros + shift[2] + places, held, 0),)
    return fetched


@triton.jit
def zero_points(weight: tl.tuple, fetched: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    if weight.zeros is not None:
        return fetched[1].to(tl.int32)
    else:
        return tl.full(fetched[0].shape, 128 if _trait(KIND, "has_table") else _trait(KIND, "zero_point"), tl.int32)


@triton.jit
def scales_and_mins(
    weight: tl.tuple, shift: tl.tuple, rows: tl.tensor, fetched: tl.tuple, KIND: tl.constexpr, HALF: tl.constexpr
) -> tl.tuple:
    """[rows, B]. A weight is (level - zero point) * scale - min."""
    SCALES: tl.constexpr = _scale_codes(KIND)
    items, mins = fetched[0], tl.zeros(fetched[0].shape, tl.float32)
    if SCALES == "":
        scales = items.to(tl.float32)
    elif SCALES == "e8m0":
        scales = (items.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif SCALES == "e4m3_pair":
        scales = from_fp8((items >> (8 * HALF)) & 0xFF) * tl.load(weight.factors + shift[2] + rows)[:, None]
    else:
        scales, mins = _ggml_scales(items, SCALES, HALF)
    return scales * _step(KIND), mins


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
def split_in_four(quads: tl.tensor) -> tl.tuple:
    """Along the last two axes, which are [2, 2]."""
    even, odd = quads.split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def by_byte(values: tl.tensor) -> tl.tuple:
    """From [B, 16], the four [1, B, 4] that go with each byte of a half's words."""
    return split_in_four(values.reshape(1, values.shape[0], 4, 2, 2))


@triton.jit
def tiny_level(words: tl.tensor, BYTE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """A byte's value times 2**-120 for fp8, or else 2**-133. Moving bits is four times as fast as a conversion."""
    if KIND == "fp8":
        return (words << (24 - 8 * BYTE) >> 4 & (0x87F00000 - 2**32)).to(tl.float32, bitcast=True)
    else:
        return permute_bytes(words, 0, 0x4044 + (BYTE << 8)).to(tl.float32, bitcast=True)
