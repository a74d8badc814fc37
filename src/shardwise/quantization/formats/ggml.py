"""llama.cpp's formats with mins, tables or two levels of scales. A K-quant's 256 weights are a super-block."""

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits, ScaleCodes

# An item has float16 factors, and then the small integers that they multiply.
_SCALE = ScaleCodes("k_scale", "int32", None, lambda d, q: (d[..., :1] * q[..., 2:3], None), 2, 1)
_PAIR = ScaleCodes("k_pair", "int32", None, lambda d, q: (d[..., :1] * q[..., 2:4], None), 2)
_MIN = ScaleCodes("k_min", "int64", None, lambda d, q: (d[..., :1] * q[..., 4:5], d[..., 1:2] * q[..., 5:6]), 4, 2)
_MIN_PAIR = ScaleCodes(
    "k_min_pair",
    "int64",
    decode=lambda d, q: (d[..., :1] * (q[..., 4:6] & 15), d[..., 1:2] * (q[..., 4:6] >> 4 & 15)),
    shared_bytes=4,
    unused_bytes=2,
)
_FLOAT_MIN = ScaleCodes("float16_min", "int32", decode=lambda d, _: (d[..., :1], -d[..., 1:]))
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)

GGML_FORMATS = (
    FormatTraits(name="q2_k", bits=2, scale_codes=_MIN_PAIR, counts_as="int4"),
    FormatTraits(name="q3_k", bits=3, zero_point=4, scale_codes=_PAIR, counts_as="int4"),
    FormatTraits(name="q4_k", bits=4, scale_codes=_MIN, counts_as="int4"),
    FormatTraits(name="q5_k", bits=5, scale_codes=_MIN, counts_as="int4"),
    FormatTraits(name="q6_k", bits=6, zero_point=32, scale_codes=_PAIR, counts_as="int8"),
    FormatTraits(name="q4_1", bits=4, scale_codes=_FLOAT_MIN, counts_as="int4"),
    FormatTraits(name="q5_1", bits=5, scale_codes=_FLOAT_MIN, counts_as="int4"),
    FormatTraits(name="iq4_nl", bits=4, values=_IQ4, counts_as="int4"),
    FormatTraits(name="iq4_xs", bits=4, values=_IQ4, scale_codes=_SCALE, counts_as="int4"),
)
GGML_KINDS = tuple(each.name for each in GGML_FORMATS)
