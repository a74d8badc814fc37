"""The launches that change each row of a product by its own adapter."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardwise.backends.cuda.batch import ADAPTED_ROWS
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import adapters as kernels
from shardwise.backends.interface import AdaptedMatrix
from shardwise.tensors.dtypes import Array

_SPLITS, _SPLIT_TILES = 8, 32  # so few tiles cannot fill the GPU, unless their inputs are split
_OUTPUTS = 128  # at a time


class Terms(NamedTuple):
    """The LowRank terms of all the adapters, where they lie."""

    origin: Tensor
    # [adapters, most terms]: how far `a` and `b` lie from the origin, in 16 items; rank; first output; outputs
    terms: Tensor
    most: int
    length: int  # of each `a`: its inputs, or a table's rows


class Adapters:
    def __init__(self, gpu: CudaDevice, matrix: AdaptedMatrix) -> None:
        self._gpu, changes = gpu, matrix.changes
        self._factors = _stacked(gpu, [each.factors for each in changes], 1)
        self._biases = _stacked(gpu, [each.bias for each in changes], 0)
        terms = [term for each in changes for term in each.terms]
        ranks = [term.b.inputs for term in terms]
        self._rank_tile = min(64, max(16, power_of_two(max(ranks, default=1))))
        self._rank_tiles, self._grain = pieces_of(max(ranks, default=1), self._rank_tile), math.gcd(8, *ranks)
        origin = terms[0].a.weight.items if terms else gpu.empty(1)
        table = np.zeros((len(changes), max(1, *(len(each.terms) for each in changes)), 5), np.int64)
        for rows, change in zip(table, changes, strict=True):
            for row, (a, b, first) in zip(rows, change.terms, strict=False):
                shifts = [
                    (each.weight.items.data_ptr() - origin.data_ptr()) / (16 * origin.itemsize) for each in (a, b)
                ]
                assert all(each.is_integer() for each in shifts), "weights are aligned to 64 bytes or more"
                row[:] = *shifts, b.inputs, first, b.outputs
        self._terms = Terms(origin, gpu.tensor(table), table.shape[1], origin.numel() // ranks[0] if terms else 0)

    def change_product(self, out: Tensor, x: Tensor, tiles: Tensor) -> None:
        """`out` has what the unchanged matrix makes of `x`. `tiles` are those of `Batch.adapted`."""
        count = len(tiles) // (1 + ADAPTED_ROWS)
        low, depth = self._room(count, _SPLITS if count <= _SPLIT_TILES else 1), 32 * 8 // self._terms.origin.itemsize
        kernels.shrink[count, self._terms.most * self._rank_tiles, low.shape[2]](
            x.to(self._terms.origin.dtype), low, self._terms, tiles, ADAPTED_ROWS, self._rank_tile, depth
        )
        self._expand(out, low, tiles)

    def change_rows(self, out: Tensor, rows: Tensor, scale: float, tiles: Tensor) -> None:
        """`out` has those rows of the unchanged table, times `scale`."""
        low = self._room(len(tiles) // (1 + ADAPTED_ROWS), 1)
        kernels.look_up_low[low.shape[:2]](rows, low, self._terms, tiles, scale, ADAPTED_ROWS, self._rank_tile)
        self._expand(out, low, tiles)

    def _room(self, tiles: int, splits: int) -> Tensor:
        return self._gpu.empty(tiles, self._terms.most * self._rank_tiles, splits, ADAPTED_ROWS, self._rank_tile)

    def _expand(self, out: Tensor, low: Tensor, tiles: Tensor) -> None:
        kernels.expand[len(low), pieces_of(out.shape[1], _OUTPUTS)](
            *(low, out, self._terms, tiles, self._factors, self._biases, out.shape[1], self._rank_tiles),
            *(low.shape[2], self._grain, ADAPTED_ROWS, self._rank_tile, _OUTPUTS),
            num_stages=1,
        )


def _stacked(gpu: CudaDevice, vectors: list[Array | None], neutral: float) -> Tensor | None:
    if (some := next((each for each in vectors if each is not None), None)) is None:
        return None
    return gpu.tensor(np.stack([np.full_like(some, neutral) if each is None else each for each in vectors])).float()
