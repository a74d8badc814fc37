"""Norming and rotating a step's heads, and storing its keys and values.

A head's first PAIRS pairs of dimensions turn. A CENTERED is None where there is no norm.
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import cos_and_sin, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.pages import store_vectors
from shardwise.backends.cuda.kernels.positions import kept_slot
from shardwise.backends.cuda.kernels.rows import scale_and_shift, spread


@triton.jit
def _sides(columns: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """Which columns are the first of a pair, and which the second."""
    if INTERLEAVED:
        return (columns % 2 == 0) & (columns < 2 * PAIRS), (columns % 2 == 1) & (columns < 2 * PAIRS)
    else:
        return columns < PAIRS, (columns >= PAIRS) & (columns < 2 * PAIRS)


@triton.jit
def turn_of(
    rotation: tl.tuple,
    token: tl.tensor,
    tokens: tl.tuple,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """The factors [1, D] of a dimension and of its partner. It reads only tables, so it need not wait for inputs."""
    if PAIRS == 0:
        return 1.0, 0.0
    else:
        columns = tl.arange(0, D)[None, :]
        turns, is_long = columns < 2 * PAIRS, tl.load(tokens.lengths + token) > rotation.short_length
        both = rotation.frequencies + columns  # so that no load waits for another
        frequencies = tl.where(is_long, tl.load(both + 2 * PAIRS, turns, 0.0), tl.load(both, turns, 0.0))
        position = tl.load(tokens.positions + token)
        if tokens.coordinates is not None:
            axes = tl.load(rotation.axes + columns, turns, -1)
            position = tl.where(axes < 0, position, tl.load(tokens.coordinates + token * 3 + axes, axes >= 0, 0))
        cos, sin = cos_and_sin(position.to(tl.float32) * frequencies)
        sin = tl.where(_sides(columns, PAIRS, INTERLEAVED)[0], -sin, sin)
        return tl.where(turns, cos * rotation.scale, 1.0), tl.where(turns, sin * rotation.scale, 0.0)


@triton.jit
def read_heads(
    starts: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, DIM: tl.constexpr, D: tl.constexpr
) -> tl.tuple:
    """[heads, D] from the start of each head, and the partner of each number."""
    columns = tl.arange(0, D)[None, :]
    x = tl.load(starts + columns, columns < DIM, 0.0).to(tl.float32)
    if PAIRS == 0:
        return x, x
    else:
        SHIFT: tl.constexpr = 1 if INTERLEAVED else PAIRS
        is_first, is_second = _sides(columns, PAIRS, INTERLEAVED)
        # Two loads of whole vectors, where one that gathered would take a number at a time.
        later, earlier = tl.load(starts + columns + SHIFT, is_first), tl.load(starts + columns - SHIFT, is_second, 0.0)
        return x, tl.where(is_first, later, earlier).to(tl.float32)


@triton.jit
def rotated(
    read: tl.tuple,
    norm: tl.tuple,
    turn: tl.tuple,
    CENTERED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """From the results of `read_heads` and `turn_of`. Its barriers would hold up any load that followed."""
    x, partner = read
    columns = tl.arange(0, x.shape[1])[None, :]
    held = columns < DIM
    if CENTERED is not None:
        mean, inverse = spread(x, held, DIM, norm.epsilon, CENTERED)
        x = scale_and_shift((x - mean) * inverse, norm, columns, held)
        if PAIRS > 0:
            SHIFT: tl.constexpr = 1 if INTERLEAVED else PAIRS
            is_first, is_second = _sides(columns, PAIRS, INTERLEAVED)
            partner = (partner - mean) * inverse
            later = scale_and_shift(partner, norm, columns + SHIFT, is_first)
            partner = tl.where(is_first, later, scale_and_shift(partner, norm, columns - SHIFT, is_second))
    if PAIRS > 0:
        x = x * turn[0] + partner * turn[1]
    return tl.where(held, x, 0.0)


@triton.jit
def query_factor(scaling: tl.tuple, position: tl.tensor) -> tl.tensor:
    if scaling is None:
        return 1.0
    else:
        return 1 + scaling.factor * tl.log(1 + ((position + scaling.offset) // scaling.period).to(tl.float32))


@triton.jit
def store_heads(
    keys: tl.tensor,
    values: tl.tensor,
    cache: tl.tuple,
    kv_head: tl.tensor,
    slot: tl.tensor,
    KIND: tl.constexpr,
    PART: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """`kv_head` and `slot` are [heads, 1], and a slot of -1 is skipped."""
    vectors = kv_head.to(tl.int64) * (2 * DIM // PART) * cache.slots + slot
    store_vectors(cache, vectors, keys, slot >= 0, KIND, DIM, PART)
    store_vectors(cache, vectors + cache.slots, values, slot >= 0, KIND, DIM, PART)


@overlapped
@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tuple,
    tokens: tl.tuple,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    rotation: tl.tuple,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    value_norm: tl.tuple,
    scaling: tl.tuple,
    QUERY_CENTERED: tl.constexpr,
    KEY_CENTERED: tl.constexpr,
    VALUE_CENTERED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """H of a token's query heads, or in the later programs, H of its KV heads."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * H
    row, columns = qkv + token * (heads + 2 * kv_heads) * DIM, tl.arange(0, D)[None, :]
    slot = kept_slot(tl.load(tokens.slots + token), RANK, RANKS)
    turn = turn_of(rotation, token, tokens, PAIRS, INTERLEAVED, D)
    factor = query_factor(scaling, tl.load(tokens.positions + token))
    wait_for_inputs()
    if first < heads:
        own = first + tl.arange(0, H)[:, None]
        read = read_heads(row + tl.minimum(own, heads - 1) * DIM, PAIRS, INTERLEAVED, DIM, D)
        x = rotated(read, query_norm, turn, QUERY_CENTERED, PAIRS, INTERLEAVED, DIM)
        put(queries + (token * heads + own) * DIM + columns, x * factor, (own < heads) & (columns < DIM))
    else:
        own = first - (heads + H - 1) // H * H + tl.arange(0, H)[:, None]
        starts = row + (heads + tl.minimum(own, kv_heads - 1)) * DIM
        read_keys = read_heads(starts, PAIRS, INTERLEAVED, DIM, D)
        read_values = read_heads(starts + kv_heads * DIM, 0, False, DIM, D)
        keys = rotated(read_keys, key_norm, turn, KEY_CENTERED, PAIRS, INTERLEAVED, DIM)
        values = rotated(read_values, value_norm, turn, VALUE_CENTERED, 0, False, DIM)
        store_heads(keys, values, cache, own, tl.where(own < kv_heads, slot, -1), KIND, PART, DIM)
