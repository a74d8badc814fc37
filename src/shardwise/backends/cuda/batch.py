"""A step's chunks as tables of integers, which reach the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardwise.backends.interface import BLOCK_TOKENS, Chunk
from shardwise.checkpoint.dtypes import Array

TILE_TOKENS = 128


class Tokens(NamedTuple):
    """By token, except for the blocks."""

    positions: Tensor
    slots: Tensor  # in the cache; -1 for padding
    lengths: Tensor  # of its whole sequence
    tables: Tensor  # where its sequence's blocks start
    blocks: Tensor


class Batch(NamedTuple):
    ids: Tensor  # -1 - i stands for the token that the last step sampled in its row i
    wanted: Tensor  # the tokens that get logits
    singles: Tensor  # (token, 1) for each chunk of one token
    tiles: Tensor  # (first token, count) for the others
    tokens: Tokens

    @staticmethod
    def of(tables: Sequence[Tensor]) -> "Batch":
        ids, wanted, singles, tiles, *others = tables
        return Batch(ids, wanted, singles, tiles, Tokens(*others))


def tables_of(chunks: Sequence[Chunk], padding: int) -> list[Array]:
    """Those of a Batch, in order. The padding tokens read the first chunk's first position, and store nothing."""
    counts = np.array([len(chunk.tokens) for chunk in chunks] + [1] * padding)
    starts, outputs, lengths = np.array([(c.start, c.outputs, c.length) for c in chunks] + [(0, 1, 0)] * padding).T
    used = [chunk.blocks[: (chunk.start + len(chunk.tokens) - 1) // BLOCK_TOKENS + 1] for chunk in chunks]
    blocks = np.fromiter(chain.from_iterable(used), np.int32)
    tables = np.array([0, *accumulate(map(len, used[:-1]))] + [0] * padding).repeat(counts)
    firsts = counts.cumsum() - counts
    within = np.arange(counts.sum()) - firsts.repeat(counts)
    positions, left = starts.repeat(counts) + within, counts.repeat(counts) - within
    slots = blocks[tables + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    slots[len(slots) - padding :] = -1
    ids = np.array([token for chunk in chunks for token in chunk.tokens] + [0] * padding)
    is_single = (counts == 1).repeat(counts)
    # Later tiles have longer contexts, so they start first.
    singles, tiles = np.flatnonzero(is_single), np.flatnonzero(~is_single & (within % TILE_TOKENS == 0))[::-1]
    runs = [np.column_stack([each, np.minimum(left[each], TILE_TOKENS)]).ravel() for each in (singles, tiles)]
    wanted = np.flatnonzero(left <= outputs.repeat(counts))
    return [ids, wanted, *runs, positions, slots, lengths.repeat(counts), tables, blocks]
