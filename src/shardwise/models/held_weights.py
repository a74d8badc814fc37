"""Where a rank keeps each tensor, and its answers when the caller reads some rows back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.backends.interface import Backend, Matrix
from shardwise.quantization.codes import BLOCK, QuantFormat, unpack_codes
from shardwise.quantization.tensors import Arrangement
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array
from shardwise.tensors.gather import Patch, overlaps


class Question(NamedTuple):
    name: str
    plane: str
    rows: range


class Placing(NamedTuple):
    """What a rank remembers of an Arrangement, whose source may be gone by the time of a save."""

    kind: str
    places: slice | Array  # of each column, among the blocks' places
    groups: Array  # of each block

    @staticmethod
    def of(quant_format: QuantFormat, arrangement: Arrangement) -> "Placing":
        places = slice(len(arrangement.columns)) if arrangement.is_in_order else arrangement.places.astype(np.int32)
        return Placing(quant_format.kind, places, arrangement.groups)


@dataclass(frozen=True)
class HeldMatrix:
    """Where a rank keeps some of a matrix: in a backend's matrix, from `first_row` on."""

    backend: Backend
    matrix: Matrix
    first_row: int
    rows: Ranges
    columns: range
    placing: Placing | None  # if it is quantized

    def patches(self, plane: str, wanted: range) -> Iterator[Patch]:
        columns, placing = slice(self.columns.start, self.columns.stop), self.placing
        if not self.columns:
            return
        if placing and plane == "groups":
            yield from HeldVector(placing.groups.repeat(BLOCK)[placing.places], (self.columns,)).patches(plane, wanted)
            return
        if placing and plane == "input_scales":
            if any(self.rows):
                scales = self.backend.read_blocks(self.matrix, range(self.first_row, self.first_row + 1)).input_scales
                assert scales is not None
                yield from HeldVector(scales.ravel()[placing.places], (self.columns,)).patches(plane, wanted)
            return
        for held, rows in overlaps(self.rows, (wanted,)):
            own = range(self.first_row + held.start, self.first_row + held.stop)
            if placing is None:
                yield Patch((rows, columns), self.backend.read_rows(self.matrix, own))
            elif plane == "codes":
                codes = unpack_codes(self.backend.read_blocks(self.matrix, own).codes, placing.kind)
                yield Patch((rows, columns), codes.reshape(len(own), -1)[:, placing.places])
            else:
                places = slice(1) if plane == "factors" else placing.groups
                yield Patch((rows, places), getattr(self.backend.read_blocks(self.matrix, own), plane))


@dataclass(frozen=True)
class HeldVector:
    values: Array
    rows: Ranges
    width: int = 1  # the values in each row

    def patches(self, plane: str, wanted: range) -> Iterator[Patch]:
        for own, rows in overlaps(self.rows, (wanted,)):
            yield Patch((rows, slice(self.width)), self.values.reshape(-1, self.width)[own])
