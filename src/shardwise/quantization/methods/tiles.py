"""Scales and zeros that hold for a rectangle of a matrix: a group, an output, a block or all of it."""

from dataclasses import dataclass
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.quantization.methods.stored_module import groups_in
from shardwise.quantization.views import RepeatedRows
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import WithNewAxis


@dataclass(frozen=True)
class Tiles:
    matrix: tuple[int, ...]  # its shape
    height: int
    width: int

    @property
    def grid(self) -> tuple[int, int]:
        return groups_in(self.matrix[0], self.height), groups_in(self.matrix[1], self.width)

    @property
    def stored_shapes(self) -> list[tuple[int, ...]]:
        """Writers differ in whether they keep last axes of length 1."""
        return [self.grid[:axes] for axes in (2, 1, 0) if set(self.grid[axes:]) <= {1}]

    def by_output(self, stored: TensorSource) -> TensorSource:
        """As [outputs, groups]."""
        while len(stored.shape) < 2:
            stored = WithNewAxis(stored, len(stored.shape))
        return stored if self.height == 1 else RepeatedRows(stored, self.height, (self.matrix[0], self.grid[1]))


def check_block(name: str, block: Any) -> tuple[int, int]:
    if not isinstance(block, list | tuple) or [isinstance(size, int) and size > 0 for size in block] != [True, True]:
        raise ShardwiseError(f"The quantization_config's {name} must be two positive integers, not {block!r}.")
    return block[0], block[1]
