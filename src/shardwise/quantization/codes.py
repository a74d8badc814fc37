"""Quantized weights in memory: codes in blocks of 32 inputs, each with a scale and perhaps a zero point."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import FormatTraits
from shardwise.tensors.dtypes import READABLE, Array, convert

BLOCK = 32


@dataclass(frozen=True)
class QuantFormat:
    """Of one matrix."""

    kind: str
    scale_dtype: str = "bfloat16"  # or the name of the format's `scale_codes`
    has_zeros: bool = False  # otherwise every block has the format's zero point

    @property
    def traits(self) -> FormatTraits:
        return FORMATS[self.kind]

    @property
    def code_bytes(self) -> int:
        return BLOCK * self.traits.bits // 8

    @property
    def scale_storage(self) -> str:
        return codes.storage if (codes := self.traits.scale_codes) else self.scale_dtype

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + READABLE[self.scale_storage].itemsize + self.has_zeros

    @property
    def planes(self) -> list[str]:
        """The fields of `Blocks` that it has."""
        return ["codes", "scales", *["zeros"] * self.has_zeros, *["factors"] * self.traits.has_factors]


class Blocks(NamedTuple):
    codes: Array  # uint8 [rows, blocks, code_bytes]
    scales: Array  # [rows, blocks], in the format's scale_storage
    zeros: Array | None  # uint8 [rows, blocks]
    factors: Array | None = None  # float32 [rows, 1]


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)


def in_blocks(values: Array) -> Array:
    """[rows, columns] as [rows, blocks, 32], padded with zeros."""
    rows, columns = values.shape
    padded = np.pad(values, [(0, 0), (0, -columns % BLOCK)]) if columns % BLOCK else values
    return padded.reshape(rows, blocks_in(columns), BLOCK)


def pack_codes(codes: Array, kind: str) -> Array:
    """From [..., 32] codes. With 4 bits, code i + 16 is the high half of code i's byte, as in GGUF's Q4_0."""
    return codes[..., :16] | codes[..., 16:] << 4 if FORMATS[kind].bits == 4 else codes


def unpack_codes(packed: Array, kind: str) -> Array:
    return np.concatenate([packed & 15, packed >> 4], -1) if FORMATS[kind].bits == 4 else packed


def dequantize(blocks: Blocks, quant_format: QuantFormat) -> Array:
    """float32 [rows, 32 * blocks]."""
    codes, traits = unpack_codes(blocks.codes, quant_format.kind), quant_format.traits
    zeros = traits.zero_point if blocks.zeros is None else blocks.zeros[..., None]
    levels = codes.astype(np.float32) - zeros if traits.values is None else traits.values[codes]
    if traits.scale_codes:
        scales = traits.scale_codes.values[blocks.scales[..., None].view(np.uint8)]
    else:
        scales = convert(blocks.scales, "float32")[..., None]
    if blocks.factors is not None:
        scales = scales * blocks.factors[..., None]
    parts = scales.shape[2]
    values: Array = levels.reshape(*scales.shape, BLOCK // parts) * scales[..., None]
    return values.reshape(len(codes), BLOCK * codes.shape[1])
