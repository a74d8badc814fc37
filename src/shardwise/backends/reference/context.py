"""The cached tokens that a chunk may attend to, and which of them each of its own tokens sees."""

import torch
from torch import Tensor

from shardwise.backends.interface import BLOCK_TOKENS, FREED, Attention, Capacity, Chunk


class Context:
    """`slots`, `positions` and `keepers` end with those of the chunk's tokens. A slot is in its keeper's cache."""

    def __init__(self, chunk: Chunk, table: list[int], capacity: Capacity, device: torch.device) -> None:
        sparsity = capacity.sparsity
        own, places = chunk.positions(), torch.arange(chunk.start + len(chunk.tokens), device=device)
        blocks = torch.tensor(table, device=device)[places // capacity.block_tokens]
        self._spans = torch.from_numpy(sparsity.spans(own)).to(device) if sparsity else None
        is_read = blocks != FREED
        if self._spans is not None:
            edges = torch.zeros(len(places) + 1, dtype=torch.int64, device=device)
            edges.index_add_(0, self._spans.flatten(), edges.new_tensor([1, -1]).repeat(self._spans.numel() // 2))
            is_read &= (edges.cumsum(0)[:-1] > 0) | (places >= chunk.start)
        self._own, self._ends = places.new_tensor(own), places.new_tensor(chunk.image_ends())
        self.slots = (blocks * BLOCK_TOKENS + places % BLOCK_TOKENS)[is_read]
        self.keepers = (places // BLOCK_TOKENS % capacity.spread)[is_read]
        self.positions = torch.cat([places[: chunk.start], self._own])[is_read]
        nodes = len(chunk.parents)
        self._descends = torch.ones(len(own), nodes, dtype=torch.bool, device=device)  # from each token of the tree
        for node, parent in enumerate(chunk.parents):
            self._descends[node - nodes] = parent >= 0 and self._descends[parent - nodes]
            self._descends[node - nodes, node] = True

    def seen_by(self, rows: slice, attention: Attention | None = None) -> tuple[Tensor, Tensor]:
        """Distances and a mask, each [rows, context]."""
        own, window = self._own[rows, None], attention and attention.window
        distance = own - self.positions
        is_seen = self.positions < self._ends[rows, None] if attention and attention.two_way else distance >= 0
        if attention and window:
            is_seen &= distance <= own % window if attention.is_window_aligned else distance < window
        is_seen[:, len(self.positions) - self._descends.shape[1] :] &= self._descends[rows]
        if self._spans is not None:
            starts, stops = self._spans[rows, :, None].unbind(-1)
            is_seen &= ((starts <= self.positions) & (self.positions < stops)).any(1) | (distance < 0)
        return distance, is_seen
