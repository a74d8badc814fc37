"""Counting the places of a context, and finding their slots.

The cache is split by position over RANKS ranks, usually one, and RANK has only the slots that it keeps.
"""

import triton
import triton.language as tl

from shardwise.backends.interface import BLOCK_TOKENS

_PAGE = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def _kept_before(slots: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    within = slots % (_PAGE * RANKS) - _PAGE * RANK
    return slots // (_PAGE * RANKS) * _PAGE + tl.minimum(tl.maximum(within, 0), _PAGE)


@triton.jit
def kept_slot(slots: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Where a Batch's slots are in this rank's cache, or -1 if they are not."""
    if RANKS == 1:
        return slots
    else:
        return tl.where((slots >= 0) & (slots // _PAGE % RANKS == RANK), _kept_before(slots, RANK, RANKS), -1)


@triton.jit
def index_of(position: tl.tensor, fork: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Among those that attention visits: the kept ones, and all from `fork` on, whose slots any rank may keep."""
    if RANKS == 1:
        return position
    else:
        return _kept_before(tl.minimum(position, fork), RANK, RANKS) + tl.maximum(position - fork, 0)


@triton.jit
def _position_of(indices: tl.tensor, fork: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    if RANKS == 1:
        return indices
    else:
        beyond = indices - _kept_before(fork, RANK, RANKS)
        return tl.where(beyond < 0, (indices // _PAGE * RANKS + RANK) * _PAGE + indices % _PAGE, fork + beyond)


@triton.jit
def span_of(
    spans: tl.tensor, index: tl.constexpr, earliest: tl.tensor, fork: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr
) -> tl.tuple:
    """The start and the length of its part from position `earliest` on, as `index_of` counts."""
    start = index_of(tl.maximum(tl.load(spans + 2 * index), earliest), fork, RANK, RANKS)
    return start, tl.maximum(index_of(tl.load(spans + 2 * index + 1), fork, RANK, RANKS) - start, 0)


@triton.jit
def _indices_in(
    spans: tl.tensor,
    places: tl.tensor,
    earliest: tl.tensor,
    fork: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """Of places in the spans laid end to end. The last span has no end."""
    indices, passed = places, 0
    for index in tl.static_range(SPANS):
        start, length = span_of(spans, index, earliest, fork, RANK, RANKS)
        indices = tl.where(places >= passed, places + (start - passed), indices)
        passed += length
    return indices


@triton.jit
def positions_at(
    places: tl.tensor,
    spans: tl.tensor,
    earliest: tl.tensor,
    fork: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    if spans is not None:
        places = _indices_in(spans, places, earliest, fork, SPANS, RANK, RANKS)
    return _position_of(places, fork, RANK, RANKS)


@triton.jit
def entries_at(
    positions: tl.tensor, held: tl.tensor, blocks: tl.tensor, path: tl.tensor, fork: tl.tensor, RANKS: tl.constexpr
) -> tl.tensor:
    """Blocks, or from `fork` on, the slots on a tree's path. A loop loads those of its next round.

    Triton would otherwise spend half its pipeline stages on this load, and read keys and values less far ahead.
    """
    places = blocks + positions // (_PAGE * RANKS)
    if path is not None:
        places = tl.where(positions < fork, places, path + positions)
    return tl.load(places, held, 0)


@triton.jit
def slots_of(
    entries: tl.tensor,
    positions: tl.tensor,
    held: tl.tensor,
    path: tl.tensor,
    fork: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tuple:
    """From a result of `entries_at`. Also which of them this rank has."""
    slots = entries * _PAGE + (positions & (_PAGE - 1))
    if path is not None:
        slots = tl.where(positions < fork, slots, kept_slot(entries, RANK, RANKS))
        if RANKS > 1:
            held &= slots >= 0
    return slots, held
