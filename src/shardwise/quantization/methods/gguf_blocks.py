"""From the bytes of GGUF's block types to our codes and scales, with the same bits in another order.

NumPy is slow on short axes, so the bytes are first turned into [32-bit word, GGUF block].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS
from shardwise.tensors.dtypes import READABLE, Array


class KeptType(NamedTuple):
    """Both functions take uint8 [GGUF block, bytes]."""

    quant_format: QuantFormat
    codes: Callable[[Array], Array]  # gives the bytes of our blocks' codes, in turn
    scales: Callable[[Array], Array]  # gives their items, as any dtype

    def split(self, stored: Array) -> tuple[Array, Array]:
        """Codes [rows, blocks, bytes] and scales [rows, blocks], from [rows, GGUF blocks, bytes]."""
        flat, rows = stored.reshape(-1, stored.shape[2]), len(stored)
        codes, scales = (np.ascontiguousarray(each(flat)) for each in (self.codes, self.scales))
        return (
            codes.view(np.uint8).reshape(rows, -1, self.quant_format.code_bytes),
            scales.view(READABLE[self.quant_format.scale_storage]).reshape(rows, -1),
        )


def _words(stored: Array, start: int, size: int) -> Array:
    return np.ascontiguousarray(stored[:, start : start + size].view(np.uint32).T)


def _plane(stored: Array, start: int, width: int, run: int) -> Array:
    """[8 blocks, word, super-block]. In each `run` of bytes in the file, the k-th fields are consecutive weights."""
    words, fields = _words(stored, start, 32 * width).reshape(-1, 1, run // 4, len(stored)), 8 // width
    shifts = np.arange(0, 8, width, dtype=np.uint32)[:, None, None]
    quads = (words >> shifts & np.uint32(0x01010101 * ((1 << width) - 1))).reshape(8, fields, width, -1)
    plane: Array = np.bitwise_or.reduce(quads << shifts, 1)
    return plane


def _k_codes(*planes: tuple[int, int, int]) -> Callable[[Array], Array]:
    return lambda stored: np.concatenate([_plane(stored, *each) for each in planes], 1).transpose(2, 0, 1)


# In Q5_0 and Q5_1, bit i of a word is the high bit of weight i. These are our words for each value of its first byte.
_HIGH_BITS = sum((np.arange(256, dtype=np.uint32) >> bit & 1) << bit % 4 * 8 + bit // 4 for bit in range(8))


def _five_bits(stored: Array) -> Array:
    codes = np.empty((len(stored), 5), np.uint32)
    codes[:, :4] = stored[:, -16:].view(np.uint32)
    codes[:, 4] = sum(np.take(_HIGH_BITS, stored[:, index - 20]) << 2 * index for index in range(4))
    return codes


def _items(stored: Array, factors: slice, own: Array) -> Array:
    """From [8 blocks, super-block] numbers of 16 bits."""
    size = factors.stop - factors.start
    shared = stored[:, factors].view(f"u{size}")[:, 0]
    return np.transpose(own.astype(f"u{2 * size}") << 8 * size | shared)


def _bytes(stored: Array, start: int, size: int) -> Array:
    return np.ascontiguousarray(stored[:, start : start + size].T)


def _pairs(values: Array) -> Array:
    pairs: Array = values[::2] | values[1::2].astype(np.uint16) << 8
    return pairs


def _scales_and_mins(stored: Array) -> Array:
    """Six bits each. Those of the last four blocks have their high bits on top of the others'."""
    scales, mins, low = _bytes(stored, 4, 12).reshape(3, 4, -1)
    scales = np.concatenate([scales & 63, low & 15 | scales >> 6 << 4])
    mins = np.concatenate([mins & 63, low >> 4 | mins >> 6 << 4])
    return _items(stored, slice(0, 4), scales | mins.astype(np.uint16) << 8)


def _q3_scales(stored: Array) -> Array:
    low, high = _bytes(stored, 96, 8), _bytes(stored, 104, 4)
    scales = np.concatenate([low & 15, low >> 4]) | np.concatenate([high >> shift & 3 for shift in (0, 2, 4, 6)]) << 4
    return _items(stored, slice(108, 110), _pairs(scales - np.uint8(32)))


def _iq4_scales(stored: Array) -> Array:
    high, low = _bytes(stored, 2, 2), _bytes(stored, 4, 4)
    scales = np.stack([low[i // 2] >> i % 2 * 4 & 15 | (high[i // 4] >> i % 4 * 2 & 3) << 4 for i in range(8)])
    return _items(stored, slice(0, 2), scales - np.uint8(32))


def _last(size: int) -> Callable[[Array], Array]:
    return lambda stored: stored[:, -size:]


def _first(size: int) -> Callable[[Array], Array]:
    return lambda stored: stored[:, :size].view(f"u{size}")


def _format(kind: str) -> QuantFormat:
    return QuantFormat(kind, codes.name if (codes := FORMATS[kind].scale_codes) else "float16")


KEPT_TYPES = {
    "Q8_0": KeptType(_format("int8"), lambda stored: stored[:, 2:] + np.uint8(128), _first(2)),
    "Q4_0": KeptType(_format("int4"), _last(16), _first(2)),
    "Q4_1": KeptType(_format("q4_1"), _last(16), _first(4)),
    "Q5_0": KeptType(_format("int5"), _five_bits, _first(2)),
    "Q5_1": KeptType(_format("q5_1"), _five_bits, _first(4)),
    "MXFP4": KeptType(_format("mxfp4"), _last(16), _first(1)),
    "IQ4_NL": KeptType(_format("iq4_nl"), _last(16), _first(2)),
    "IQ4_XS": KeptType(_format("iq4_xs"), _last(128), _iq4_scales),
    "Q2_K": KeptType(
        _format("q2_k"), _k_codes((16, 2, 32)), lambda each: _items(each, slice(80, 84), _pairs(_bytes(each, 0, 16)))
    ),
    "Q3_K": KeptType(_format("q3_k"), _k_codes((32, 2, 32), (0, 1, 32)), _q3_scales),
    "Q4_K": KeptType(_format("q4_k"), _k_codes((16, 4, 32)), _scales_and_mins),
    "Q5_K": KeptType(_format("q5_k"), _k_codes((48, 4, 32), (16, 1, 32)), _scales_and_mins),
    "Q6_K": KeptType(
        _format("q6_k"),
        _k_codes((0, 4, 64), (128, 2, 32)),
        lambda each: _items(each, slice(208, 210), _pairs(_bytes(each, 192, 16))),
    ),
}
