"""Reading the blocks of a quantized `Weight`. Its KIND is a QuantFormat's, whose traits give the constants here."""

from typing import Any

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import from_fp4, from_fp8, plus_2_23


@triton.constexpr_function
def _trait(kind: str, name: str) -> Any:
    from shardwise.quantization.formats.registry import FORMATS  # Triton refuses a global that it cannot hash

    return getattr(FORMATS[kind], name)


@triton.constexpr_function
def _scale_codes(kind: str) -> str:
    codes = _trait(kind, "scale_codes")
    return codes.name if codes else ""


@triton.constexpr_function
def _four_levels(kind: str, index: int) -> int:
    """Of a table of integers, as the bytes of a signed word, each with 128 added."""
    return int((_trait(kind, "values") + 128).astype("uint8").view("int32")[index])


@triton.jit
def _plane(starts: tl.tensor, held: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, blocks, 32] fields, as `pack_codes` lays them out."""
    if WIDTH >= 4:
        codes = tl.load(starts[:, :, None] + tl.arange(0, 4 * WIDTH)[None, None, :], held[:, :, None], 0)
        if WIDTH == 4:
            codes = tl.join(codes & 15, codes >> 4).permute(0, 1, 3, 2).reshape(starts.shape[0], starts.shape[1], 32)
    else:
        places = tl.arange(0, 32)[None, None, :]
        packed = tl.load(starts[:, :, None] + places % (4 * WIDTH), held[:, :, None], 0)
        codes = ((packed >> (places // (4 * WIDTH) * WIDTH)) & ((1 << WIDTH) - 1)).to(tl.uint8)
    return codes


@triton.jit
def _from_table(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    low = tl.where(codes < 4, _four_levels(KIND, 0), _four_levels(KIND, 1))
    high = tl.where(codes < 12, _four_levels(KIND, 2), _four_levels(KIND, 3))
    return plus_2_23((tl.where(codes < 8, low, high) >> ((codes & 3) * 8)) & 0xFF) - 8388736.0


@triton.jit
def _float16_at(items: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (items >> (16 * INDEX)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _ggml_weights(levels: tl.tensor, items: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """See quantization/formats/ggml.py. `items` are [rows, blocks, 1]."""
    first, second_half = _float16_at(items, 0), tl.arange(0, 32)[None, None, :] >= 16
    if SCALES == "float16_min":
        weights = levels * first + _float16_at(items, 1)
    elif SCALES == "k_scale":
        weights = levels * (first * (items >> 16).to(tl.int8))
    elif SCALES == "k_pair":
        weights = levels * tl.where(second_half, first * (items >> 24).to(tl.int8), first * (items >> 16).to(tl.int8))
    elif SCALES == "k_min":
        weights = levels * (first * (items >> 32).to(tl.int8)) - _float16_at(items, 1) * (items >> 40).to(tl.int8)
    else:
        both = tl.where(second_half, (items >> 40).to(tl.uint8), (items >> 32).to(tl.uint8))
        weights = levels * (first * (both & 15)) - _float16_at(items, 1) * (both >> 4)
    return weights


@triton.jit
def load_blocks(
    weight: tl.tuple,
    shift: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """Levels [rows, K / 32, 32] and scales [rows or 1, K / 32 or 1], from input `start` on."""
    own = start // 32 + tl.arange(0, K // 32)[None, :]
    blocks, held = rows[:, None] * (depth // 32) + own, own < depth // 32
    BITS: tl.constexpr = _trait(KIND, "bits")
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    SCALES: tl.constexpr = _scale_codes(KIND)
    starts = weight.items + shift[0] + blocks * (4 * BITS)
    codes = _plane(starts, held, LOW)
    if BITS > LOW:
        codes |= _plane(starts + 4 * LOW, held, BITS - LOW) << LOW
    if KIND == "fp8":
        levels = from_fp8(codes)
    elif KIND == "mxfp4" or KIND == "nvfp4":
        levels = from_fp4(codes)
    elif KIND == "lut4" or KIND == "iq4_nl" or KIND == "iq4_xs":
        levels = _from_table(codes, KIND)
    elif weight.zeros is not None:
        levels = plus_2_23(codes) - plus_2_23(tl.load(weight.zeros + shift[2] + blocks, held, 0))[:, :, None]
    else:
        levels = plus_2_23(codes) - (8388608.0 + _trait(KIND, "zero_point"))
    scales = tl.load(weight.scales + shift[1] + blocks, held, 0)
    if SCALES == "e8m0":
        scales = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif SCALES == "e4m3_pair":  # its levels take the scales of their halves, which leaves one for the whole row
        low, high = from_fp8(scales & 0xFF)[:, :, None], from_fp8(scales >> 8)[:, :, None]
        levels *= tl.where(tl.arange(0, 32)[None, None, :] < 16, low, high)
        scales = tl.load(weight.factors + shift[2] + rows)[:, None]
    elif SCALES != "":
        levels, scales = _ggml_weights(levels, scales[:, :, None], SCALES), tl.full((1, 1), 1.0, tl.float32)
    if weight.input_scales is not None:
        places = own[:, :, None] * 32 + tl.arange(0, 32)[None, None, :]
        levels *= tl.load(weight.input_scales + shift[2] + places, held[:, :, None], 0.0)
    return levels, scales.to(tl.float32)
