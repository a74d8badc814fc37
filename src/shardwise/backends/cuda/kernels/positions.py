"""Counting in a cache that is split by position over RANKS ranks. With one, each of these changes nothing."""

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
def position_of(indices: tl.tensor, fork: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    if RANKS == 1:
        return indices
    else:
        beyond = indices - _kept_before(fork, RANK, RANKS)
        return tl.where(beyond < 0, (indices // _PAGE * RANKS + RANK) * _PAGE + indices % _PAGE, fork + beyond)
