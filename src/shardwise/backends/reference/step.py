"""A step's tokens on the device, and the tables that its layers share."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk, Rotary
from shardwise.backends.reference.adapters import rows_by_adapter
from shardwise.backends.reference.batching import Contexts
from shardwise.backends.reference.cache import TorchCache
from shardwise.backends.reference.context import View
from shardwise.backends.reference.recurrent import Segments
from shardwise.backends.reference.workspace import upload


class Step:
    def __init__(
        self, chunks: Sequence[Chunk], capacity: Capacity, device: torch.device, sampled: Tensor | None
    ) -> None:
        """`sampled` has the last step's tokens, which negative ids stand for."""
        self.chunks, self.capacity, self.device = chunks, capacity, device
        sizes = np.array([(chunk.start, len(chunk.tokens), chunk.outputs) for chunk in chunks])
        self._owners, stops = np.arange(len(chunks)).repeat(sizes[:, 1]), sizes[:, 1].cumsum()  # each token's chunk
        (starts, lengths, outputs), left = sizes[self._owners].T, stops[self._owners] - np.arange(stops[-1])
        self._places = starts + lengths - left  # in their sequences
        ids, positions = np.fromiter(chain.from_iterable(c.tokens for c in chunks), np.int64), self._places.copy()
        for chunk, stop in zip(chunks, stops, strict=True):
            if chunk.images:
                chunk.image_ends()  # which checks them
            if chunk.parents:
                positions[stop - len(chunk.tokens) : stop] = chunk.positions()
        tables = [ids, positions, np.flatnonzero(left <= outputs)]
        self.ids, self.positions, self.wanted = upload(np.concatenate(tables), device).split_with_sizes(
            list(map(len, tables))
        )
        if sampled is not None and ids.min() < 0:
            self.ids = self.ids.where(self.ids >= 0, sampled[(-1 - self.ids).clamp(min=0)])
        self._contexts: dict[View, Contexts] = {}
        self._slots: dict[tuple[int, int], tuple[Tensor | slice, Tensor]] = {}
        self._rotations: dict[tuple[Rotary, int, bool], tuple[Tensor, Tensor, Tensor]] = {}

    def contexts(self, view: View) -> Contexts:
        if view not in self._contexts:
            self._contexts[view] = Contexts(self.chunks, view, self.capacity, self.device)
        return self._contexts[view]

    def store(self, cache: TorchCache, table: int, rank: int, vectors: Tensor) -> None:
        """Of those tokens that this rank keeps."""
        if (table, rank) not in self._slots:
            self._slots[table, rank] = self._new_slots(table, rank)
        rows, slots = self._slots[table, rank]
        cache.store(slots, vectors[rows])

    @cached_property
    def adapter_rows(self) -> list[dict[int, Tensor]]:
        """Among all the tokens, and among those that get logits."""
        return [rows_by_adapter(self.chunks, outputs_only, self.device) for outputs_only in (False, True)]

    @cached_property
    def segments(self) -> Segments:
        return Segments(self.chunks, self.device)

    def rotated(self, heads: Tensor, rotary: Rotary, out: Tensor | None = None) -> Tensor:
        """`heads` is [tokens, heads, dim], or has only the tokens that get logits. `out` may be the same."""
        key = rotary, heads.shape[2], len(heads) < len(self.ids)
        if key not in self._rotations:
            self._rotations[key] = self._rotation(*key)
        partners, cos, sin = self._rotations[key]
        return torch.addcmul(heads * cos, heads.index_select(2, partners), sin, out=out)

    def _new_slots(self, table: int, rank: int) -> tuple[Tensor | slice, Tensor]:
        """Which of the tokens this rank keeps, and where."""
        size, places = self.capacity.block_tokens, self._places
        blocks = [
            c.tables[table][c.start // size : (c.start + len(c.tokens) - 1) // size + 1]
            for c in self.chunks
            if c.tokens
        ]
        is_first = (places % size == 0) | (np.diff(self._owners, prepend=-1) > 0)  # of the step, in its block
        slots = np.array([*chain.from_iterable(blocks)])[is_first.cumsum() - 1] * BLOCK_TOKENS + places % BLOCK_TOKENS
        kept = np.flatnonzero(places % size // BLOCK_TOKENS == rank)
        return slice(None) if len(kept) == len(places) else upload(kept, self.device), upload(slots[kept], self.device)

    def _rotation(self, rotary: Rotary, dim: int, outputs_only: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each dimension's partner, and the factors of both, [tokens, 1, dim]."""
        partners, axes, frequencies, long, cos_scales, sin_scales = _by_dimension(rotary, dim, self.device)
        if rotary.long_frequencies:
            is_long = np.array([chunk.length > rotary.short_length for chunk in self.chunks])[self._owners, None, None]
            frequencies = long.where(upload(is_long, self.device, np.bool_), frequencies)
        positions = self.positions.view(-1, 1, 1)
        if rotary.axes:
            coordinates = np.concatenate([chunk.all_coordinates() for chunk in self.chunks])
            positions = upload(coordinates[:, None], self.device).index_select(2, axes)
        angles = positions * frequencies
        angles = angles[self.wanted] if outputs_only else angles
        return partners, angles.cos().mul_(cos_scales), angles.sin().mul_(sin_scales)


@cache
def _by_dimension(rotary: Rotary, dim: int, device: torch.device) -> list[Tensor]:
    """Partners, axes, both frequencies, and the scales of cosines and sines."""
    turning = np.arange(2 * len(rotary.frequencies))
    first, second = turning.reshape(-1, 2).T if rotary.interleaved else turning.reshape(2, -1)
    partners, axes, floats = np.arange(dim), np.zeros(dim), np.zeros((4, dim))
    partners[first], partners[second] = second, first
    axes[first] = axes[second] = rotary.axes or 0
    floats[:2, first] = floats[:2, second] = [rotary.frequencies, rotary.long_frequencies or rotary.frequencies]
    floats[2] = 1
    floats[2:, turning], floats[3, first] = rotary.scale, -rotary.scale
    return [upload(partners, device), upload(axes, device), *upload(floats, device, np.float32)]
