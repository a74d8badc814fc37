"""The spare programs of an attention launch, which take parts of long contexts, and the room for their results."""

from typing import NamedTuple

from torch import Tensor

from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import splits as kernels

ENDLESS = 1 << 30
_MOST_SPARE = 1024  # with the most tiles, the kernels can still count the programs in 11 bits
_MERGED_COLUMNS, _MERGED_PARTS = 32, 32  # at a time


class Splits(NamedTuple):
    tiles: Tensor  # (first token, count)
    positions: Tensor
    tile_tokens: int  # at most
    unit: int  # of positions; no shorter context is split
    longest: int  # that a token sees
    # By part, token and head:
    peaks: Tensor
    masses: Tensor
    mixed: Tensor


class Launch(NamedTuple):
    """These are also three arguments of the kernels."""

    splits: Splits
    tile_count: int
    spare: int

    @staticmethod
    def of(
        gpu: CudaDevice,
        tiles: Tensor,
        positions: Tensor,
        spare: int,
        shape: tuple[int, int, int],
        unit: int,
        longest: int,
    ) -> "Launch":
        """`shape` is that of a whole tile's results: [tokens, heads, width]."""
        count = len(tiles) // 2
        spare = min(spare, _MOST_SPARE) if spare > 1 and count <= kernels.MOST_TILES.value else 0
        rows = max(1, 2 * spare * shape[0] * shape[1])
        partial = gpu.empty(rows), gpu.empty(rows), gpu.empty(rows, shape[2])
        return Launch(Splits(tiles, positions, shape[0], unit, longest, *partial), count, spare)

    @property
    def programs(self) -> int:
        return self.tile_count + self.spare

    def merge(self, gpu: CudaDevice, out: Tensor, log_masses: Tensor | None, sinks: Tensor | None, heads: int) -> None:
        if self.spare:
            width = self.splits.mixed.shape[1]
            columns = min(_MERGED_COLUMNS, power_of_two(width))
            slices = pieces_of(width, columns)
            rows = min(self.splits.tile_tokens * heads, pieces_of(16 * gpu.processors, self.tile_count * slices))
            kernels.merge[self.tile_count, rows, slices](
                *self, out, log_masses, sinks, heads, width, columns, _MERGED_PARTS, num_warps=1
            )
