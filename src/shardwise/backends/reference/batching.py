"""Dividing a step's chunks among padded batches for attention."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cache_spec import blocks_for
from shardwise.backends.interface import BLOCK_TOKENS, FREED, Capacity, Chunk
from shardwise.backends.reference.context import Context, Member, View
from shardwise.backends.reference.workspace import joined, most_items, upload

_MOST_SLOTS = 1 << 16  # that a batch copies out of the cache, unless one chunk has more
_MOST_MASKED_KEYS = 8192  # a longer chunk goes alone, since torch spreads only unmasked keys over a GPU


class Contexts:
    """All of a step's for one view."""

    def __init__(self, chunks: Sequence[Chunk], view: View, capacity: Capacity, device: torch.device) -> None:
        batches = _batches(_members(chunks, view, capacity), view, capacity, device)
        self._contexts = [Context(each, view, capacity, device) for each in batches]
        padded = np.concatenate([each.rows.ravel() for each in self._contexts])
        self._rows: tuple[Tensor, Tensor] | None = None  # from the step's to the padded ones, and back
        if not np.array_equal(padded, np.arange(len(padded))):
            self._rows = upload(padded, device), upload(np.unique(padded, return_index=True)[1], device)

    def map(self, function: Callable[..., Sequence[Tensor]], *by_query: Tensor) -> Sequence[Tensor]:
        """`function` takes a context and tensors [chunks, queries, ...], and gives others."""
        padded = [each.index_select(0, self._rows[0]) for each in by_query] if self._rows else by_query
        results, stop = [], 0
        for context in self._contexts:
            start, stop = stop, stop + context.rows.size
            own = (each[start:stop].view(*context.rows.shape, *each.shape[1:]) for each in padded)
            results.append([each.flatten(0, 1) for each in function(context, *own)])
        outputs = [joined(each, 0) for each in zip(*results, strict=True)]
        return [each.index_select(0, self._rows[1]) for each in outputs] if self._rows else outputs


def _members(chunks: Sequence[Chunk], view: View, capacity: Capacity) -> Iterator[Member]:
    row, size = 0, capacity.block_tokens
    for chunk in chunks:
        if not (count := chunk.outputs if view.outputs_only else len(chunk.tokens)):
            continue
        table, stop = chunk.tables[view.table], blocks_for(chunk.start + len(chunk.tokens), size)
        indices: Sequence[int] = range(view.first_seen(chunk.start) // size, stop)
        if capacity.sparsity:
            spans = capacity.sparsity.spans(chunk.positions()).reshape(-1, 2)
            firsts, stops = ((spans[spans[:, 0] < spans[:, 1]] + [0, size - 1]) // size).T
            is_spanned = (np.bincount(firsts, minlength=stop + 1) - np.bincount(stops, minlength=stop + 1)).cumsum() > 0
            indices = [index for index in indices if is_spanned[index] or index >= chunk.start // size]
        if FREED in table:
            indices = [index for index in indices if table[index] != FREED]
        yield Member(range(row, row + count), chunk, indices)
        row += count


def _batches(members: Iterable[Member], view: View, capacity: Capacity, device: torch.device) -> list[list[Member]]:
    """Of chunks of similar sizes. The limits on memory also keep padding from costing much more than another batch."""
    batches: list[list[Member]] = []
    most_slots, queries, keys = min(_MOST_SLOTS, capacity.cache_blocks * BLOCK_TOKENS), 0, 0
    for member in sorted(members, key=lambda each: (len(each.rows), len(each.indices)), reverse=True):
        keys = max(keys, len(member.indices) * BLOCK_TOKENS)
        slots = (len(batches[-1]) + 1) * keys if batches else most_slots + 1
        if slots > most_slots or keys > _MOST_MASKED_KEYS or slots * queries * view.heads > most_items(device):
            batches.append([])
            queries, keys = len(member.rows), len(member.indices) * BLOCK_TOKENS
        batches[-1].append(member)
    return [sorted(each, key=lambda member: member.rows.start) for each in batches]
