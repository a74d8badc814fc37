"""Rounding weights to a format. Where it has a native kernel, that gives the same bits as the plain twin here."""

import numpy as np

from shardwise import native
from shardwise.quantization.codes import Blocks, QuantFormat, in_blocks, pack_codes
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import FormatTraits
from shardwise.tensors.dtypes import Array, convert


def quantize(values: Array, kind: str) -> Blocks:
    """Rows as `QuantFormat(kind)`."""
    blocks = np.ascontiguousarray(in_blocks(convert(values, "float32")))
    if not native.is_built() or not (traits := FORMATS[kind]).native_rounding:
        return quantize_plainly(blocks, kind)
    codes = np.empty((*blocks.shape[:2], QuantFormat(kind).code_bytes), np.uint8)
    scales = np.empty(blocks.shape[:2], np.uint16)
    module = native.module()
    levels = traits.levels(np.arange(16)).astype(int).tolist() if traits.bits == 4 else []
    native_kind = module.DType[traits.native_rounding]
    module.quantize(blocks, native_kind, levels, traits.targets, codes, scales, native.instruction_set())
    return Blocks(codes, scales, None)


@np.errstate(all="ignore")
def quantize_plainly(blocks: Array, kind: str) -> Blocks:
    traits = FORMATS[kind]
    assert traits.encode
    x = np.moveaxis(blocks, -1, 0)  # [32, rows, blocks]; Python's sum adds these in the kernel's order
    found = _searched_scales(x, traits) if traits.targets else np.abs(x).max(0) / traits.largest
    scales = convert(found + sum(x * 0), "bfloat16")  # a weight that is not finite must show
    codes = traits.encode(blocks * _inverse(convert(scales, "float32"))[..., None])
    return Blocks(pack_codes(codes.astype(np.uint8), kind), scales, None)


def _searched_scales(x: Array, traits: FormatTraits) -> Array:
    """Tries each target for the extreme weight, and takes the least-squares scale of the best.

    Errors count in proportion to their weight's magnitude, since a model can depend on a few very large weights.
    """
    assert traits.encode
    extreme = np.take_along_axis(x, np.abs(x).argmax(0)[None], 0)[0]
    inverse, best_fit = _inverse(extreme), np.zeros_like(extreme)
    values, best_scale = x * inverse, best_fit
    for target in traits.targets:
        levels = traits.levels(traits.encode(x * (inverse * target)).astype(np.uint8))
        weighted = np.abs(values) * levels
        products = sum(weighted * values)
        scale = products / np.maximum(sum(weighted * levels), 1)
        best_scale = np.where(scale * products > best_fit, scale, best_scale)
        best_fit = np.maximum(best_fit, scale * products)
    scales: Array = best_scale * extreme
    return scales


def _inverse(scales: Array) -> Array:
    """0 for a block of zeros."""
    return np.where(np.abs(scales) > 1e-30, 1 / scales, 0)
