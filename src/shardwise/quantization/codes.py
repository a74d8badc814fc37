"""Quantized weights in memory: codes in blocks of 32 inputs, each with a scale and perhaps a zero point."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import SUPER_BLOCK, FormatTraits, ScaleCodes
from shardwise.tensors.dtypes import READABLE, Array, convert

BLOCK = 32


@dataclass(frozen=True)
class QuantFormat:
    """Of one matrix."""

    kind: str
    scale_dtype: str = "bfloat16"  # or the name of the format's `scale_codes`
    has_zeros: bool = False  # otherwise every block has the format's zero point
    has_input_scales: bool = False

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
    def scale_bytes(self) -> tuple[int, int]:
        """Those that a super-block's scales share, and those that a block has to itself."""
        size, codes = READABLE[self.scale_storage].itemsize, self.traits.scale_codes
        return (codes.shared_bytes, size - codes.shared_bytes - codes.unused_bytes) if codes else (0, size)

    @property
    def packed_bytes(self) -> float:
        """Of a block, where each super-block has its shared bytes only once."""
        shared, own = self.scale_bytes
        return self.code_bytes + shared / SUPER_BLOCK + own + self.has_zeros

    @property
    def planes(self) -> list[str]:
        """The fields of `Blocks` that it has for each row."""
        return ["codes", "scales", *["zeros"] * self.has_zeros, *["factors"] * self.traits.has_factors]


class Blocks(NamedTuple):
    codes: Array  # uint8 [rows, blocks, code_bytes]
    scales: Array  # [rows, blocks], in the format's scale_storage
    zeros: Array | None  # uint8 [rows, blocks]
    factors: Array | None = None  # float32 [rows, 1]
    input_scales: Array | None = None  # float32 [blocks, 32], the same for every row


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)


def in_blocks(values: Array) -> Array:
    """[rows, columns] as [rows, blocks, 32], padded with zeros."""
    rows, columns = values.shape
    padded = np.pad(values, [(0, 0), (0, -columns % BLOCK)]) if columns % BLOCK else values
    return padded.reshape(rows, blocks_in(columns), BLOCK)


def plane_widths(bits: int) -> list[int]:
    """A block has the low bits of all its codes, and then any others."""
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    return [low, bits - low] if bits > low else [low]


def pack_codes(codes: Array, kind: str) -> Array:
    """From [..., 32] codes. In a plane of n bytes, byte i has a field for each of the codes i, i + n, and so on.

    With 4 bits, code i + 16 is thus the high half of code i's byte, as in GGUF's Q4_0.
    """
    widths = plane_widths(FORMATS[kind].bits)
    if widths in ([8], [4]):
        return codes if widths == [8] else codes[..., :16] | codes[..., 16:] << 4
    planes = []
    for width, low in zip(widths, (0, widths[0]), strict=False):
        fields = (codes >> low & (1 << width) - 1).reshape(*codes.shape[:-1], 8 // width, 4 * width)
        planes.append(sum(fields[..., index, :] << index * width for index in range(8 // width)))
    return np.concatenate(planes, -1)


def unpack_codes(packed: Any, kind: str, join: Callable[..., Any] = np.concatenate) -> Any:
    """With their own `join`, it works for torch's and JAX's arrays too."""
    if FORMATS[kind].bits == 8:
        return packed
    codes, low = None, 0
    for width in plane_widths(FORMATS[kind].bits):
        plane = packed[..., 4 * low : 4 * (low + width)]
        fields = join([plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)], -1)
        codes, low = fields if codes is None else codes | fields << low, low + width
    return codes


def scale_items(storage: str, shared: Array, own: Array) -> Array:
    """[rows, blocks], from the uint8 [rows, blocks, bytes] of their two parts."""
    items = np.zeros((*own.shape[:2], 1), READABLE[storage])
    first, by_byte = shared.shape[2], items.view(np.uint8)
    by_byte[..., :first], by_byte[..., first : first + own.shape[2]] = shared, own
    return items[..., 0]


def scaled_levels(levels: Any, scales: Any, mins: Any = None) -> Any:
    """Weights [rows, places], from levels [rows, blocks, 32] and scales [rows, blocks, parts], of any array library."""
    values = levels.reshape(*scales.shape, BLOCK // scales.shape[2]) * scales[..., None]
    return (values if mins is None else values - mins[..., None]).reshape(len(levels), BLOCK * levels.shape[1])


@np.errstate(invalid="ignore")  # the bytes of an item that are no float16 may read as NaN
def dequantize(blocks: Blocks, quant_format: QuantFormat) -> Array:
    """float32 [rows, 32 * blocks]."""
    codes, traits = unpack_codes(blocks.codes, quant_format.kind), quant_format.traits
    levels = traits.levels(codes) if blocks.zeros is None else codes.astype(np.float32) - blocks.zeros[..., None]
    items, mins = blocks.scales[..., None], None
    match traits.scale_codes:
        case ScaleCodes(decode=decode) if decode:
            scales, mins = decode(items.view(np.float16).astype(np.float32), items.view(np.int8))
        case ScaleCodes(values=values) if values is not None:
            scales = values[items.view(np.uint8)]
        case _:
            scales = convert(blocks.scales, "float32")[..., None]
    if blocks.factors is not None:
        scales = scales * blocks.factors[..., None]
    weights: Array = scaled_levels(levels, scales, mins)
    return weights if blocks.input_scales is None else weights * blocks.input_scales.ravel()
