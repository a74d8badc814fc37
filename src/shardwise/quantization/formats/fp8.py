"""8-bit floats (e4m3). A block's largest weight becomes 448 or -448."""

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits
from shardwise.tensors.dtypes import Array


def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    return np.concatenate([positive, -positive]).astype(np.float32)


E4M3 = _e4m3_values()  # by code; the format's NaN, 127, reads as 480


def _encode(values: Array) -> Array:
    """To nearest, and between two to the even code."""
    midpoints = (E4M3[:126] + E4M3[1:127]) / 2
    low, high = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes: Array = np.where(low % 2, high, low) + 128 * np.signbit(values)
    return codes


FP8 = FormatTraits(name="fp8", bits=8, values=E4M3, counts_as="fp8", encode=_encode, largest=448, native_rounding="fp8")
