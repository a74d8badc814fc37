"""8-bit integers. A block's largest weight becomes 127 or -127."""

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits

INT8 = FormatTraits(
    name="int8",
    bits=8,
    zero_point=128,
    choose_scales=lambda x: np.abs(x).max(0) / 127,
    encode=lambda scaled: np.rint(scaled.clip(-128, 127)) + 128,
)
