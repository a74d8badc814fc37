"""4-bit codes for levels that lie closer together near zero, as weights do."""

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits
from shardwise.tensors.dtypes import Array

# They give normally distributed blocks the least squared error. Integers within 32 let AVX2 sum a block in 16 bits.
_LEVELS = np.array([-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27], np.float32)


def _encode(scaled: Array) -> Array:
    halves = np.rint((scaled * 2 - 0.5).clip(-64, 63))
    codes: Array = np.searchsorted(_LEVELS[:-1] + _LEVELS[1:], halves, "right")
    return codes


LUT4 = FormatTraits(
    name="lut4",
    bits=4,
    values=_LEVELS,
    counts_as="int4",
    encode=_encode,
    targets=(-28, -30, -32, -34, 27),
    native_rounding="table4",
)
