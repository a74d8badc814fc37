"""Quantized weights in blocks of 32 inputs. A weight is `(code - zero) * scale`, or for fp8 `code * scale`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.tensors.dtypes import STORAGE, Array, convert

BLOCK = 32
KINDS = ("int8", "int4", "fp8")


@dataclass(frozen=True)
class QuantFormat:
    kind: str
    scale_dtype: str = "bfloat16"
    has_zeros: bool = False  # otherwise each is the middle code

    @property
    def middle(self) -> int:
        return 8 if self.kind == "int4" else 128

    @property
    def code_bytes(self) -> int:
        return BLOCK // 2 if self.kind == "int4" else BLOCK

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + STORAGE[self.scale_dtype].itemsize + self.has_zeros


class Blocks(NamedTuple):
    codes: Array  # uint8 [rows, blocks, code_bytes]
    scales: Array  # [rows, blocks], in the coding's scale_dtype
    zeros: Array | None  # uint8 [rows, blocks]


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)


def in_blocks(values: Array) -> Array:
    """[rows, columns] as [rows, blocks, 32], padded with zeros."""
    rows, columns = values.shape
    padded = np.pad(values, [(0, 0), (0, -columns % BLOCK)]) if columns % BLOCK else values
    return padded.reshape(rows, blocks_in(columns), BLOCK)


def pack_codes(codes: Array, kind: str) -> Array:
    """From [..., 32] codes. int4 keeps code i + 16 in the high half of code i's byte, as GGUF's Q4_0 does."""
    return codes[..., :16] | codes[..., 16:] << 4 if kind == "int4" else codes


def unpack_codes(packed: Array, kind: str) -> Array:
    return np.concatenate([packed & 15, packed >> 4], -1) if kind == "int4" else packed


def dequantize(blocks: Blocks, coding: QuantFormat) -> Array:
    """float32 [rows, 32 * blocks]."""
    codes = unpack_codes(blocks.codes, coding.kind)
    zeros = coding.middle if blocks.zeros is None else blocks.zeros[..., None]
    levels = E4M3[codes] if coding.kind == "fp8" else codes.astype(np.float32) - zeros
    values: Array = levels * convert(blocks.scales, "float32")[..., None]
    return values.reshape(len(codes), BLOCK * codes.shape[1])


def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    return np.concatenate([positive, -positive]).astype(np.float32)


E4M3 = _e4m3_values()  # by code; the format's NaN, 127, reads as 480
