"""4-bit floats (e2m1), as checkpoints have them. Rounding to them loses more than rounding to int4."""

import numpy as np

from shardwise.quantization.formats.fp8 import E4M3
from shardwise.quantization.formats.traits import FormatTraits, ScaleCodes

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_E8M0 = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)  # 2 ** (code - 127), but 0 for the smallest

MXFP4 = FormatTraits(name="mxfp4", bits=4, values=E2M1, scale_codes=ScaleCodes("e8m0", "uint8", _E8M0))
NVFP4 = FormatTraits(
    name="nvfp4", bits=4, values=E2M1, scale_codes=ScaleCodes("e4m3_pair", "int16", E4M3), has_factors=True
)
