"""Rounding weights to a format. Where it has a native kernel, that gives the same bits as the plain twin here."""

import numpy as np

from shardwise import native
from shardwise.quantization.codes import Blocks, QuantFormat, in_blocks, pack_codes
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import inverse
from shardwise.tensors.dtypes import Array, convert


def quantize(values: Array, kind: str) -> Blocks:
    """Rows as `QuantFormat(kind)`."""
    blocks = np.ascontiguousarray(in_blocks(convert(values, "float32")))
    if not native.is_built() or kind not in native.module().DType.__members__:
        return quantize_plainly(blocks, kind)
    codes = np.empty((*blocks.shape[:2], QuantFormat(kind).code_bytes), np.uint8)
    scales = np.empty(blocks.shape[:2], np.uint16)
    module = native.module()
    module.quantize(blocks, module.DType[kind], codes, scales, native.instruction_set())
    return Blocks(codes, scales, None)


@np.errstate(all="ignore")
def quantize_plainly(blocks: Array, kind: str) -> Blocks:
    traits = FORMATS[kind]
    assert traits.choose_scales and traits.encode
    x = np.moveaxis(blocks, -1, 0)  # [32, rows, blocks]; Python's sum adds these in the kernel's order
    scales = convert(traits.choose_scales(x) + sum(x * 0), "bfloat16")  # a weight that is not finite must show
    codes = traits.encode(blocks * inverse(convert(scales, "float32"))[..., None])
    return Blocks(pack_codes(codes.astype(np.uint8), kind), scales, None)
