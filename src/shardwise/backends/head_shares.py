"""Where a rank's own heads lie among all of them, when the cache is split by position."""

from typing import NamedTuple

from shardwise.backends.interface import Attention, HeadShare


class Move(NamedTuple):
    """Of consecutive columns."""

    source: int
    target: int
    width: int


def share_of(attention: Attention, spread: int) -> HeadShare | None:
    """Checked, since a share that doesn't fit would only give wrong answers."""
    share = attention.share
    if share is None:
        fits = spread == 1
    else:
        heads, kv_heads = set(range(attention.group_starts[-1])), set(range(len(attention.group_starts) - 1))
        fits = 0 <= share.rank < spread and {*share.heads} <= heads and {*share.given} <= {*share.kv_heads} <= kv_heads
    if not fits:
        raise ValueError(f"{share} does not fit these heads and a cache on {spread} ranks")
    return share


def whole_width(attention: Attention) -> int:
    """Of all the queries, and of any keys and values."""
    return (attention.group_starts[-1] + 2 * attention.new_kv_heads) * attention.head_dim


def contributed(attention: Attention, share: HeadShare) -> list[Move]:
    """From this rank's queries, keys and values to those of all the heads."""
    heads, kv_heads = attention.group_starts[-1], len(attention.group_starts) - 1
    key, count = len(share.heads) + share.given.start - share.kv_heads.start, len(share.given) * attention.stores
    by_head = [
        (0, share.heads.start, len(share.heads)),
        (key, heads + share.given.start, count),
        (key + len(share.kv_heads), heads + kv_heads + share.given.start, count),
    ]
    return [Move(*(each * attention.head_dim for each in move)) for move in by_head if move[-1]]


def wanted(attention: Attention, share: HeadShare) -> Move:
    """From the results of all the heads to this rank's."""
    return Move(min(share.heads, default=0) * attention.head_dim, 0, len(share.heads) * attention.head_dim)
