"""The cached tokens that a batch of chunks attends to, and which of them each query sees."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cache_spec import blocks_for
from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk
from shardwise.backends.reference.workspace import most_items, upload
from shardwise.tensors.dtypes import Array

_NEVER = 1 << 40  # the position of padding


class View(NamedTuple):
    """What decides which tokens a layer's queries see. Layers with equal ones share their contexts."""

    table: int
    rank: int  # among those of Capacity.spread
    heads: int
    window: int | None = None
    is_window_aligned: bool = False
    two_way: bool = False
    outputs_only: bool = False  # the queries are those of the tokens that get logits

    def first_seen(self, position: int) -> int:
        if not self.window:
            return 0
        return position - position % self.window if self.is_window_aligned else max(0, position + 1 - self.window)


class Member(NamedTuple):
    """A chunk in a batch."""

    rows: range  # among the step's queries
    chunk: Chunk
    indices: Sequence[int]  # of the entries of its block table that it reads

    @property
    def end(self) -> int:
        return self.chunk.start + len(self.chunk.tokens)


class Context:
    """A batch. Each chunk's queries are padded with its last one, and its keys with ones that no query sees."""

    def __init__(self, members: Sequence[Member], view: View, capacity: Capacity, device: torch.device) -> None:
        self._members, self._view, self._sparsity, self._device = members, view, capacity.sparsity, device
        starts, counts = np.array([(each.rows.start, len(each.rows)) for each in members]).T[..., None]
        self.rows: Array = starts + np.minimum(np.arange(counts.max()), counts - 1)  # [chunks, queries]
        blocks = [[each.chunk.tables[view.table][index] for index in each.indices] for each in members]
        indices = _padded([each.indices for each in members], _NEVER)
        firsts = np.array([_padded(blocks), indices]) * [[[BLOCK_TOKENS]], [[capacity.block_tokens]]]
        firsts[1] += view.rank * BLOCK_TOKENS
        slots, self._places = (
            (upload(firsts[..., None], device) + torch.arange(BLOCK_TOKENS, device=device)).flatten(2).unbind()
        )
        self._runs: list[tuple[slice, Tensor]] = []
        self._bias: Tensor | None = None
        # Whether it is one chunk, whose tokens each see all those up to themselves.
        chunk, end = members[0].chunk, members[0].end
        self.is_causal = len(members) == capacity.spread == 1 and len(blocks[0]) == blocks_for(end, BLOCK_TOKENS)
        self.is_causal &= not (self._sparsity or chunk.parents or (view.two_way and chunk.images))
        self.is_causal &= view.first_seen(end - 1) == 0
        if self.is_causal:
            self.slots, self._places = slots[:, :end], self._places[:, :end]
        else:  # an unwritten slot may hold a NaN, which a weight of zero would not cancel
            is_written = self._places < upload([[each.end] for each in members], device)
            self.slots, self._places = slots.where(is_written, slots[:, :1]), self._places.where(is_written, _NEVER)
        self._step = max(1, most_items(device) // (view.heads * self.slots.numel()))

    @property
    def is_one_run(self) -> bool:
        return bool(self._step >= self.rows.shape[1])

    def runs(self) -> Iterable[tuple[slice, Tensor]]:
        """Of queries, each with the mask [chunks, queries, keys] of what they see. Small masks serve every layer."""
        runs = (slice(start, start + self._step) for start in range(0, self.rows.shape[1], self._step))
        masks = ((rows, self._seen_by(rows)) for rows in runs)
        if self.rows.shape[1] * self.slots.numel() > most_items(self._device):
            return masks
        self._runs = self._runs or list(masks)
        return self._runs

    def bias(self, dtype: torch.dtype) -> Tensor:
        """For one query in each chunk: [chunks, 1, 1, keys], with minus infinity where it does not see."""
        if self._bias is None:
            self._bias = torch.where(self._seen_by(slice(1)), 0, -torch.inf).to(dtype)[:, None]
        return self._bias

    def distances(self, rows: slice) -> Tensor:
        """[chunks, queries, keys]."""
        return self._own[:, rows, None] - self._positions[:, None]

    def _seen_by(self, rows: slice) -> Tensor:
        own, positions, view = self._own[:, rows, None], self._positions[:, None], self._view
        is_seen = positions < self._image_ends[:, rows, None] if view.two_way else positions <= own
        if view.window:
            is_seen &= positions >= (own - own % view.window if view.is_window_aligned else own + 1 - view.window)
        if self._tree:
            descends = self._tree.descends[:, rows]
            is_seen &= descends.gather(2, self._tree.nodes[:, None].expand(-1, descends.shape[1], -1))
        if self._spans is not None:
            starts, stops = self._spans[:, rows, :, None].unbind(-1)
            positions_by_span = positions[:, :, None]
            is_seen &= ((starts <= positions_by_span) & (positions_by_span < stops)).any(2) | (positions > own)
        return is_seen

    def _by_query(self, of_tokens: Callable[[Chunk], list[int]]) -> list[list[int]]:
        return _padded([of_tokens(each.chunk)[-len(each.rows) :] for each in self._members])

    @cached_property
    def _own(self) -> Tensor:
        if any(each.chunk.parents for each in self._members):
            return upload(self._by_query(Chunk.positions), self._device)
        return upload(self.rows + np.array([[each.end - each.rows.stop] for each in self._members]), self._device)

    @cached_property
    def _image_ends(self) -> Tensor:
        return upload(self._by_query(Chunk.image_ends), self._device)

    @cached_property
    def _spans(self) -> Tensor | None:
        if not self._sparsity:
            return None
        spans = self._sparsity.spans(np.ravel(self._by_query(Chunk.positions)))
        return upload(spans.reshape(*self.rows.shape, -1, 2), self._device)

    @cached_property
    def _positions(self) -> Tensor:
        """Of the keys. They differ from their places only in a tree."""
        return self._places - self._tree.lags.gather(1, self._tree.nodes) if self._tree else self._places

    @cached_property
    def _tree(self) -> "_Tree | None":
        if not (most := max(len(each.chunk.parents) for each in self._members)):
            return None
        lags = np.zeros((len(self._members), 1 + most), np.int64)
        descends = np.ones((*self.rows.shape, 1 + most), bool)
        for index, (rows, chunk, _) in enumerate(self._members):
            count, first = len(chunk.parents), len(chunk.tokens) - len(chunk.parents)
            lags[index, 1 : 1 + count] = (chunk.start + np.arange(len(chunk.tokens)) - chunk.positions())[first:]
            by_token = np.zeros((len(chunk.tokens), most), bool)
            for node, parent in enumerate(chunk.parents):
                by_token[first + node] = parent >= 0 and by_token[first + parent]
                by_token[first + node, node] = True
            descends[index, :, 1:] = by_token[self.rows[index] - rows.stop]
        before = upload([[each.end - len(each.chunk.parents) - 1] for each in self._members], self._device)
        nodes = (self._places - before).clamp(0, most)
        return _Tree(nodes, upload(lags, self._device), upload(descends, self._device, np.bool_))


class _Tree(NamedTuple):
    nodes: Tensor  # [chunks, keys]: from 1 on, or 0 for a key before the tree
    lags: Tensor  # [chunks, nodes]: a node's place minus its position
    descends: Tensor  # [chunks, queries, nodes]


def _padded(rows: Sequence[Sequence[int]], filler: int | None = None) -> list[list[int]]:
    """By default with each one's last value."""
    width = max(map(len, rows))
    return [[*row, *[row[-1] if filler is None else filler] * (width - len(row))] for row in rows]
