"""Latent attention and its indexer. A token's heads fill a tile, so each token attends by itself.

A cache has one vector for each slot. The other arguments are as in the kernels of attention.
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.attention import (
    divisor_of,
    indices_in,
    read_vectors,
    rotated,
    span_of,
    store_vectors,
)
from shardwise.backends.cuda.kernels.numerics import dot, narrow, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.positions import index_of, kept_slot, position_of
from shardwise.backends.interface import BLOCK_TOKENS

_PAGE = tl.constexpr(BLOCK_TOKENS)
_LOWEST = tl.constexpr(-1e30)  # a running maximum starts here, since minus infinity less itself is NaN


@overlapped
@triton.jit
def rotate_and_store_latent(
    queries: tl.tensor,
    out: tl.tensor,
    key: tl.tensor,
    latent: tl.tensor,
    keys: tl.tuple,
    latents: tl.tuple,
    tokens: tl.tuple,
    rotation: tl.tuple,
    heads: tl.tensor,
    query_dim: tl.tensor,
    out_dim: tl.tensor,
    out_heads: tl.tensor,
    first_head: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    LATENT: tl.constexpr,
    L: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """The last DIM columns of H query heads, to the same place in `out`. The last program stores a token's vectors."""
    wait_for_inputs()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * H
    if first < heads:
        own, columns = first + tl.arange(0, H)[:, None], tl.arange(0, D)[None, :]
        starts = queries + (token * heads + tl.minimum(own, heads - 1) + 1) * query_dim - DIM
        places = out + (token * out_heads + first_head + own + 1) * out_dim - DIM + columns
        put(places, rotated(starts, None, rotation, token, tokens, None, DIM, D), (own < heads) & (columns < DIM))
    else:
        row = token + tl.zeros((1, 1), tl.int64)
        slot = kept_slot(tl.load(tokens.slots + row), RANK, RANKS).to(tl.int64)
        store_vectors(
            keys, slot, rotated(key + row * DIM, None, rotation, token, tokens, None, DIM, D), slot >= 0, KIND, DIM, DIM
        )
        if latent is not None:
            every = tl.arange(0, L)[None, :]
            values = tl.load(latent + row * LATENT + every, every < LATENT, 0.0).to(tl.float32)
            store_vectors(latents, slot, values, slot >= 0, KIND, LATENT, LATENT)


@triton.jit
def _visited(
    token: tl.tensor,
    tokens: tl.tuple,
    forks: tl.tensor,
    spans: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tuple:
    """How many places a token's context has on this rank, and its fork."""
    stop = tl.load(tokens.positions + token) + 1
    fork = stop if forks is None else tl.load(forks + 2 * token)
    count = index_of(stop, fork, RANK, RANKS)
    if spans is not None:
        count = 0
        for index in tl.static_range(SPANS):
            count += span_of(spans + token * (2 * SPANS), index, 0, fork, RANK, RANKS)[1]
    return count, fork


@triton.jit
def _slots_at(
    places: tl.tensor,
    held: tl.tensor,
    token: tl.tensor,
    fork: tl.tensor,
    tokens: tl.tuple,
    forks: tl.tensor,
    spans: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """Those of some places of a token's context, or -1."""
    if spans is not None:
        places = indices_in(spans + token * (2 * SPANS), places, 0, fork, SPANS, RANK, RANKS)
    positions = position_of(places, fork, RANK, RANKS)
    blocks = tokens.blocks + tl.load(tokens.tables + token)
    slots = tl.load(blocks + positions // (_PAGE * RANKS), held, 0) * _PAGE + positions % _PAGE
    if forks is not None:
        path, is_forked = tokens.blocks + tl.load(forks + 2 * token + 1), held & (positions >= fork)
        slots = tl.where(is_forked, kept_slot(tl.load(path + positions, is_forked, 0), RANK, RANKS), slots)
    return tl.where(held, slots, -1)


@overlapped
@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["log_masses"])
def attend_latent(
    queries: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    partial: tl.tuple,
    latents: tl.tuple,
    keys: tl.tuple,
    selection: tl.tensor,
    chosen: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tuple,
    forks: tl.tensor,
    spans: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    LATENT: tl.constexpr,
    L: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """H heads of one token, over one of the `splits` parts of its context, N keys at a time.

    `selection` has `chosen` slots for each token, or -1s.
    """
    wait_for_inputs()
    head, token, part = tl.program_id(0) * H + tl.arange(0, H), tl.program_id(1), tl.program_id(2)
    entries, wanted = token.to(tl.int64) * heads + head, head < heads
    starts = queries + entries[:, None] * (LATENT + DIM)
    columns, last_columns = tl.arange(0, L)[None, :], tl.arange(0, D)[None, :]
    mask = wanted[:, None] & (columns < LATENT)
    query = tl.load(starts + columns, mask, 0.0)
    rotated_query = tl.load(starts + LATENT + last_columns, wanted[:, None] & (last_columns < DIM), 0.0)
    high, fork = _visited(token, tokens, forks, spans, SPANS, RANK, RANKS)
    if selection is not None:
        high = tl.minimum(high, chosen)
    share = tl.cdiv(high, splits * N) * N
    low, high = part * share, tl.minimum(high, (part + 1) * share)
    peak, mass = tl.full((H,), _LOWEST, tl.float32), tl.zeros((H,), tl.float32)
    mixed = tl.zeros((H, L), tl.float32)
    for start in range(low, high, N):
        places = start + tl.arange(0, N)
        if selection is None:
            slots = _slots_at(places, places < high, token, fork, tokens, forks, spans, SPANS, RANK, RANKS)
        else:
            slots = tl.load(selection + token.to(tl.int64) * chosen + places, places < high, -1)
        held, vectors = slots >= 0, slots.to(tl.int64)
        values = read_vectors(latents, vectors, held, query.dtype, KIND, LATENT, LATENT, L)
        scores = dot(query, tl.trans(values), tl.zeros((H, N), tl.float32))
        scores = dot(rotated_query, tl.trans(read_vectors(keys, vectors, held, query.dtype, KIND, DIM, DIM, D)), scores)
        scores = tl.where(held[None, :], scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = dot(narrow(weights, query.dtype), values, mixed * fading[:, None])
        peak, mass = new_peak, mass * fading + tl.sum(weights, 1)
    if partial is None:
        if log_masses is not None:
            mass = divisor_of(log_masses, entries, peak, mass, wanted)
        put(out + entries[:, None] * LATENT + columns, mixed / mass[:, None], mask)
    else:
        entries = entries * splits + part
        tl.store(partial.peaks + entries, peak, wanted)
        tl.store(partial.masses + entries, mass, wanted)
        tl.store(partial.mixed + entries[:, None] * LATENT + columns, mixed, mask)


@overlapped
@triton.jit(do_not_specialize=["first", "width"])
def score_keys(
    queries: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    found: tl.tensor,
    keys: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tuple,
    forks: tl.tensor,
    spans: tl.tensor,
    SPANS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """The indexer's scores of N places of one token's context, and in `found` their slots. H covers all the heads."""
    wait_for_inputs()
    start, token = tl.program_id(0) * N, first + tl.program_id(1)
    places = start + tl.arange(0, N)
    count, fork = _visited(token, tokens, forks, spans, SPANS, RANK, RANKS)
    slots = _slots_at(places, places < count, token, fork, tokens, forks, spans, SPANS, RANK, RANKS)
    totals = tl.zeros((N,), tl.float32)
    if start < count:
        head, columns = tl.arange(0, H)[:, None], tl.arange(0, D)[None, :]
        entries = token.to(tl.int64) * heads + head
        query = tl.load(queries + entries * DIM + columns, (head < heads) & (columns < DIM), 0.0)
        own = read_vectors(keys, slots.to(tl.int64), slots >= 0, query.dtype, KIND, DIM, DIM, D)
        products = dot(query, tl.trans(own), tl.zeros((H, N), tl.float32))
        totals = tl.sum(tl.maximum(products, 0.0) * tl.load(weights + entries, head < heads, 0.0).to(tl.float32), 0)
    targets = tl.program_id(1).to(tl.int64) * width + places
    tl.store(scores + targets, tl.where(slots >= 0, totals, -float("inf")), places < width)
    tl.store(found + targets, slots, places < width)
