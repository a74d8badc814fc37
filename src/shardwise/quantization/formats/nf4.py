"""bitsandbytes' NormalFloat. Its levels are no multiples of a unit, so only the kernels for training read it."""

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits

_NEGATIVE = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004]
_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]

NF4 = FormatTraits(name="nf4", bits=4, values=np.array([*_NEGATIVE, 0, *_POSITIVE], np.float32), counts_as="int4")
