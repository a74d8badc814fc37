"""A step's tokens on the device, and the tables that its layers share."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.interface import Capacity, Chunk, Rotary
from shardwise.backends.reference.adapters import rows_by_adapter
from shardwise.backends.reference.batching import Contexts, new_slots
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
        for chunk in chunks:
            if chunk.images:
                chunk.image_ends()  # which checks them
        self.ids = upload(ids := [token for chunk in chunks for token in chunk.tokens], device)
        if sampled is not None and min(ids) < 0:
            self.ids = self.ids.where(self.ids >= 0, sampled[(-1 - self.ids).clamp(min=0)])
        self.positions = upload([each for chunk in chunks for each in chunk.positions()], device)
        is_wanted = [left <= chunk.outputs for chunk in chunks for left in range(len(chunk.tokens), 0, -1)]
        self.wanted = upload(np.flatnonzero(is_wanted), device)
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
            self._slots[table, rank] = new_slots(self.chunks, table, rank, self.capacity, self.device)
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

    def _rotation(self, rotary: Rotary, dim: int, outputs_only: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each dimension's partner, and the factors of both, [tokens, 1, dim]."""
        pairs, frequencies = len(rotary.frequencies), upload(rotary.frequencies, self.device, np.float32)
        if rotary.long_frequencies:
            is_long = [[chunk.length > rotary.short_length] for chunk in self.chunks for _ in chunk.tokens]
            long = upload(rotary.long_frequencies, self.device, np.float32)
            frequencies = long.where(upload(is_long, self.device, np.bool_), frequencies)
        positions = self.positions[:, None]
        if rotary.axes:
            coordinates = np.concatenate([chunk.all_coordinates() for chunk in self.chunks])
            positions = upload(coordinates[:, rotary.axes], self.device)
        angles = (positions.float() * frequencies)[self.wanted if outputs_only else slice(None), None]
        first, second = slice(pairs), slice(pairs, 2 * pairs)
        if rotary.interleaved:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        partners, cos, sin = np.arange(dim), angles.new_ones(len(angles), 1, dim), angles.new_zeros(len(angles), 1, dim)
        partners[first], partners[second] = range(dim)[second], range(dim)[first]
        cos[..., first] = cos[..., second] = angles.cos() * rotary.scale
        sin[..., second] = angles.sin() * rotary.scale
        sin[..., first] = -sin[..., second]
        return upload(partners, self.device), cos, sin
