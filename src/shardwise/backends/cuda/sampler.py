"""Sampling on the device, where each rank has only its own part of the logits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import sampling as kernels
from shardwise.backends.sampling import HistoryTable, Passes, Pick
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.tensors.dtypes import Array

_TILE = 2048
_NO_FLOOR = -(2**31)
# The bits of a float32 that such scores leave at zero, in whole digits of four.
_UNUSED_BITS = {torch.float32: 0, torch.float16: 12, torch.bfloat16: 16}

Picks = Any  # a Pick whose fields are tensors, by row


def picks_of(tables: Sequence[Tensor]) -> Picks:
    """From those of `tables_of_picks`."""
    return Pick._make([*tables[:3], *(each.view(torch.float32) for each in tables[3:])])


class History(NamedTuple):
    """[slots, this rank's vocabulary]."""

    biases: Tensor
    marks: Tensor


class DeviceSampler:
    def __init__(
        self, gpu: CudaDevice, communicator: Communicator, vocab_ranges: Sequence[range], rank: int, rows: int
    ) -> None:
        self._gpu, self._communicator, self._vocab_range = gpu, communicator, vocab_ranges[rank]
        tiles = [pieces_of(len(each), _TILE) for each in vocab_ranges]
        self._own_tiles, self._first_tile, self._tiles = tiles[rank], sum(tiles[:rank]), sum(tiles)
        self.sampled = gpu.empty(rows, dtype=torch.int32)
        self._bars = gpu.empty(len(self._vocab_range), dtype=torch.int8).zero_()  # 1 for a token that is never sampled
        self.history = History(
            gpu.empty(rows, len(self._vocab_range)), gpu.empty(rows, len(self._vocab_range), dtype=torch.int32)
        )

    @property
    def history_shape(self) -> tuple[int, int]:
        return len(self.sampled), len(self._vocab_range)

    def write_history(self, table: HistoryTable, slot: int, values: Array) -> None:
        self._gpu.write(getattr(self.history, table)[slot], values)

    def rule_out(self, places: Array) -> None:
        bars = np.zeros(len(self._vocab_range), np.int8)
        bars[places] = 1
        self._gpu.write(self._bars, bars)  # in place, where the graphs read it

    @torch.inference_mode()
    def replace_sampled(self, read_as: Mapping[int, int]) -> None:
        for token, other in read_as.items():
            self.sampled.masked_fill_(self.sampled == token, other)

    def __call__(self, scores: Tensor, picks: Picks, passes: Passes) -> None:
        """Fills `sampled`. The ranks choose among the same offers, so they cannot disagree."""
        rows, width = scores.shape
        if not rows:
            return
        if passes.history:
            logits, scores = scores, torch.empty_like(scores, dtype=torch.float32)
            kernels.adjust[rows, self._own_tiles](logits, scores, picks, self.history, width, _TILE)
        floors = self._floors(scores, picks) if passes.top_k else None
        peaks = self._offers(scores)[:, :, 0].amax(1) if passes.top_p or passes.min_p else None
        if passes.top_p:
            lower = self._no_floors(rows) if floors is None else floors
            floors = lower.maximum(self._floors(scores, picks, peaks, lower))
        offers, history = self._offers(scores, picks, floors, peaks), self.history if passes.history else None
        kernels.accept[(rows,)](
            offers, self.sampled, picks, history, width, self._vocab_range.start, self._tiles, power_of_two(self._tiles)
        )

    def _offers(
        self, scores: Tensor, picks: Picks | None = None, floors: Tensor | None = None, peaks: Tensor | None = None
    ) -> Tensor:
        """[rows, every rank's tiles, score and token]. Each rank fills its own, so the sum gathers them."""
        offers = self._gpu.empty(len(scores), self._tiles, 2)
        if self._own_tiles < self._tiles:
            offers.zero_()
        kernels.offer[len(scores), self._own_tiles](
            *(scores, self._bars, offers, picks, floors, peaks),
            *(len(self._vocab_range), self._vocab_range.start, self._first_tile, self._tiles, _TILE),
        )
        return self._communicator.all_reduce(offers)

    def _floors(self, scores: Tensor, picks: Picks, peaks: Tensor | None = None, lower: Tensor | None = None) -> Tensor:
        """The lowest score that top_k lets through, or with `peaks` top_p, found four bits at a time with no sort."""
        (rows, width), needed = scores.shape, picks.top_k
        floors, parts = self._no_floors(rows), self._gpu.empty(rows, self._own_tiles, 16)
        for shift in range(28, _UNUSED_BITS[scores.dtype] - 1, -4):
            kernels.weigh[rows, self._own_tiles](
                scores, self._bars, parts, picks, floors, peaks, lower, width, shift, _TILE
            )
            sums = self._communicator.all_reduce(parts.sum(1))
            if peaks is not None and shift == 28:
                needed = picks.top_p * sums[:, 0]
            kernels.raise_floor[(rows,)](sums, floors, needed, shift, num_warps=1)
        return floors

    def _no_floors(self, rows: int) -> Tensor:
        return self._gpu.empty(rows, dtype=torch.int32).fill_(_NO_FLOOR)
