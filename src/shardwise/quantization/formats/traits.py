"""What a weight format states. Slicing, saving, memory budgets and the reference backend read only this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.tensors.dtypes import Array


class ScaleCodes(NamedTuple):
    """Scales of one byte. Each byte of a block's item is the scale of an equal part of the block."""

    name: str
    storage: str  # the dtype of an item
    values: Array  # float32, by byte


@dataclass(frozen=True, eq=False, kw_only=True)
class FormatTraits:
    """A weight is `(code - zero_point) * scale` in an integer format, and `values[code] * scale` in any other."""

    name: str
    bits: int  # of a code: 4 or 8
    zero_point: int = 0  # of an integer format, unless a matrix has its own for each block
    values: Array | None = None  # float32, by code
    scale_codes: ScaleCodes | None = None  # unless scales are ordinary floats
    has_factors: bool = False  # a float32 for each row, which multiplies its scales
    # Only for the formats that `quantize=` rounds to:
    choose_scales: Callable[[Array], Array] | None = None  # from weights [32, rows, blocks] to [rows, blocks]
    encode: Callable[[Array], Array] | None = None  # from weights that were divided by their scales to codes
    for_vocabulary: str | None = None  # the format of the embedding and the output head, if it is another


def inverse(scales: Array) -> Array:
    """0 for a block of zeros."""
    return np.where(np.abs(scales) > 1e-30, 1 / scales, 0)
