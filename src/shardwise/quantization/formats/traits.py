"""What a weight format states. Slicing, saving, memory budgets and the reference backend read only this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardwise.tensors.dtypes import Array

SUPER_BLOCK = 8  # consecutive blocks


class ScaleCodes(NamedTuple):
    """A block's scales, in an integer item. With several scales or mins, each is for an equal part of the block."""

    name: str
    storage: str  # the dtype of an item
    values: Array | None = None  # float32 by byte, if each byte of an item is a scale
    # Otherwise from an item's float16s (as float32) and its signed bytes to its scales and any mins. It uses only
    # what NumPy, torch and JAX have in common.
    decode: Callable[[Any, Any], tuple[Any, Any]] | None = None
    shared_bytes: int = 0  # an item's first, which are the same throughout a super-block
    unused_bytes: int = 0  # its last


@dataclass(frozen=True, eq=False, kw_only=True)
class FormatTraits:
    """A weight is `level * scale - min`. The level is `code - zero_point` or `values[code]`, and most have no mins."""

    name: str
    bits: int  # of a code: 2 to 6, or 8
    zero_point: int = 0  # of an integer format, unless a matrix has its own for each block
    values: Array | None = None  # float32, by code
    scale_codes: ScaleCodes | None = None  # unless scales are ordinary floats
    has_factors: bool = False  # a float32 for each row, which multiplies its scales
    counts_as: str | None = None  # the value of `quantize=` that it is about as coarse as
    # Only for the formats that `quantize=` rounds to:
    encode: Callable[[Array], Array] | None = None  # from weights that were divided by their scales to codes
    targets: tuple[float, ...] = ()  # the levels that a search tries for a block's extreme weight
    largest: float = 0  # without a search, the level that its magnitude becomes
    native_rounding: str | None = None  # the kind of codes in csrc/matrix.h that `quantize` there rounds to likewise

    @property
    def has_table(self) -> bool:
        """Of 16 levels."""
        return self.bits == 4 and self.values is not None

    def levels(self, codes: Array) -> Array:
        return codes.astype(np.float32) - self.zero_point if self.values is None else self.values[codes]
