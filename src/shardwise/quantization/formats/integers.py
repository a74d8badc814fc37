"""Evenly spaced levels, with a float scale for each block."""

from functools import partial

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits
from shardwise.tensors.dtypes import Array


def _encode(middle: int, scaled: Array) -> Array:
    codes: Array = np.rint(scaled.clip(-middle, middle - 1)) + middle
    return codes


def _searched(bits: int) -> FormatTraits:
    middle = 1 << bits - 1
    targets = tuple(inside - middle for inside in (2, 1, 0.5, 0, -0.5))
    name, encode = f"int{bits}", partial(_encode, middle)
    return FormatTraits(
        name=name, bits=bits, zero_point=middle, counts_as="int4", encode=encode, targets=targets, native_rounding=name
    )


INT8 = FormatTraits(
    name="int8",
    bits=8,
    zero_point=128,
    counts_as="int8",
    encode=partial(_encode, 128),
    largest=127,
    native_rounding="int8",
)
INT4 = FormatTraits(name="int4", bits=4, zero_point=8, counts_as="int4")
SEARCHED_INTEGERS = _searched(5), _searched(6)
