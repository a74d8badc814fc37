"""Choosing codes and scales. The native kernel gives the same bits as the plain twin here."""

import numpy as np

from shardwise import native
from shardwise.quantization.codes import E4M3, Blocks, QuantFormat, in_blocks, pack_codes
from shardwise.tensors.dtypes import Array, convert

_LARGEST = {"int8": 127, "fp8": 448}


def quantize(values: Array, kind: str) -> Blocks:
    """Rows in the coding `Coding(kind)`."""
    blocks = np.ascontiguousarray(in_blocks(convert(values, "float32")))
    if not native.is_built():
        return quantize_plainly(blocks, kind)
    codes = np.empty((*blocks.shape[:2], QuantFormat(kind).code_bytes), np.uint8)
    scales = np.empty(blocks.shape[:2], np.uint16)
    module = native.module()
    module.quantize(blocks, module.DType[kind], codes, scales, native.instruction_set())
    return Blocks(codes, scales, None)


@np.errstate(all="ignore")
def quantize_plainly(blocks: Array, kind: str) -> Blocks:
    x = np.moveaxis(blocks, -1, 0)  # [32, rows, blocks]; Python's sum adds these in the kernel's order
    extreme = np.take_along_axis(x, np.abs(x).argmax(0)[None], 0)[0]
    exact = _int4_scales(x, extreme) if kind == "int4" else np.abs(extreme) / _LARGEST[kind]
    scales = convert(exact + sum(x * 0), "bfloat16")  # a weight that is not finite must show in the results
    scaled, middle = blocks * _inverse(convert(scales, "float32"))[..., None], QuantFormat(kind).middle
    codes = _e4m3_codes(scaled) if kind == "fp8" else np.rint(scaled.clip(-middle, middle - 1)) + middle
    return Blocks(pack_codes(codes.astype(np.uint8), kind), scales, None)


def _inverse(scales: Array) -> Array:
    return np.where(np.abs(scales) > 1e-30, 1 / scales, 0)


def _int4_scales(x: Array, extreme: Array) -> Array:
    """Tries several places for the extreme value, and takes the least-squares scale of the best."""
    best_fit = best_scale = np.zeros_like(extreme)
    for quarters in range(27, 36):
        levels = np.rint((x * (_inverse(extreme) * (quarters * -0.25))).clip(-8, 7))
        products = sum(x * levels)
        scale = products / np.maximum(sum(levels * levels), 1)
        best_scale = np.where(scale * products > best_fit, scale, best_scale)
        best_fit = np.maximum(best_fit, scale * products)
    return best_scale


def _e4m3_codes(values: Array) -> Array:
    """To nearest, and between two to the even code."""
    midpoints = (E4M3[:126] + E4M3[1:127]) / 2
    low, high = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes: Array = np.where(low % 2, high, low) + 128 * np.signbit(values)
    return codes
