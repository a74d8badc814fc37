"""Latent attention and its indexer. A token's heads fill a tile, so each token attends by itself.

A cache has one vector for each slot. The other arguments are as in the kernels of attention.
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import dot, narrow, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.pages import read_vectors, store_vectors
from shardwise.backends.cuda.kernels.positions import entries_at, index_of, kept_slot, positions_at, slots_of, span_of
from shardwise.backends.cuda.kernels.rotary import read_heads, rotated, turn_of
from shardwise.backends.cuda.kernels.splits import LOG2_E, LOWEST, dealt, divisor_of, first_entry, part_of, store_part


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
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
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
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * H
    row, turn = token + tl.zeros((1, 1), tl.int64), turn_of(rotation, token, tokens, PAIRS, INTERLEAVED, D)
    slot = kept_slot(tl.load(tokens.slots + row), RANK, RANKS).to(tl.int64)
    wait_for_inputs()
    if first < heads:
        own, columns = first + tl.arange(0, H)[:, None], tl.arange(0, D)[None, :]
        starts = queries + (token * heads + tl.minimum(own, heads - 1) + 1) * query_dim - DIM
        places = out + (token * out_heads + first_head + own + 1) * out_dim - DIM + columns
        put(
            places,
            rotated(read_heads(starts, PAIRS, INTERLEAVED, DIM, D), None, turn, None, PAIRS, INTERLEAVED, DIM),
            (own < heads) & (columns < DIM),
        )
    else:
        turned = rotated(
            read_heads(key + row * DIM, PAIRS, INTERLEAVED, DIM, D), None, turn, None, PAIRS, INTERLEAVED, DIM
        )
        store_vectors(keys, slot, turned, slot >= 0, KIND, DIM, DIM)
        if latent is not None:
            every = tl.arange(0, L)[None, :]
            values = tl.load(latent + row * LATENT + every, every < LATENT, 0.0).to(tl.float32)
            store_vectors(latents, slot, values, slot >= 0, KIND, LATENT, LATENT)


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def multiply_heads(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """N outputs of one head, whose matrix is its own, for a few tokens."""
    head, rows, columns = tl.program_id(1), tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, K)[None, :]
    places = weight + (head * OUTPUTS + rows[:, None]) * INPUTS + columns
    weights = tl.load(places, (rows[:, None] < OUTPUTS) & (columns < INPUTS), 0.0).to(tl.float32)
    wait_for_inputs()
    for token in range(tokens):
        inputs = tl.load(x + token * x_stride + head * x_head_stride + columns, columns < INPUTS, 0.0).to(tl.float32)
        put(out + token * out_stride + head * out_head_stride + rows, tl.sum(weights * inputs, 1), rows < OUTPUTS)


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


@overlapped
@triton.jit(do_not_specialize=["count", "spare"], do_not_specialize_on_alignment=["log_masses"])
def attend_latent(
    queries: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.tuple,
    count: tl.tensor,
    spare: tl.tensor,
    latents: tl.tuple,
    keys: tl.tuple,
    selection: tl.tensor,
    chosen: tl.tensor,
    heads: tl.tensor,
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
    """H heads of one token, over one part of its context, N keys at a time.

    `selection` has `chosen` slots for each token, or -1s.
    """
    token, first_program, parts = dealt(splits, count, spare, tl.program_id(1), True)
    head, part = tl.program_id(0) * H + tl.arange(0, H), tl.program_id(1) - first_program
    if part < parts:
        high, fork = _visited(token, tokens, forks, spans, SPANS, RANK, RANKS)
        low, high = part_of(0, high if selection is None else tl.minimum(high, chosen), part, parts, N)
        places = low + tl.arange(0, N)
        if selection is None:
            blocks = tokens.blocks + tl.load(tokens.tables + token)
            path = None if forks is None else tokens.blocks + tl.load(forks + 2 * token + 1)
            own_spans = None if spans is None else spans + token * (2 * SPANS)
            context = positions_at(places, own_spans, 0, fork, SPANS, RANK, RANKS)
            entries = entries_at(context, places < high, blocks, path, fork, RANKS)
            wait_for_inputs()
        else:
            wait_for_inputs()
            selection += token.to(tl.int64) * chosen
            entries = tl.load(selection + places, places < high, -1)
        rows, wanted = token.to(tl.int64) * heads + head, head < heads
        starts = queries + rows[:, None] * (LATENT + DIM)
        columns, last_columns = tl.arange(0, L)[None, :], tl.arange(0, D)[None, :]
        mask = wanted[:, None] & (columns < LATENT)
        query = tl.load(starts + columns, mask, 0.0)
        rotated_query = tl.load(starts + LATENT + last_columns, wanted[:, None] & (last_columns < DIM), 0.0)
        peak, mass = tl.full((H,), LOWEST, tl.float32), tl.zeros((H, N), tl.float32)
        mixed = tl.zeros((H, L), tl.float32)
        for start in range(low, high, N):
            places = start + tl.arange(0, N)
            if selection is None:
                context = positions_at(places, own_spans, 0, fork, SPANS, RANK, RANKS)
                slots, held = slots_of(entries, context, places < high, path, fork, RANK, RANKS)
                following = positions_at(places + N, own_spans, 0, fork, SPANS, RANK, RANKS)
                entries = entries_at(following, places + N < high, blocks, path, fork, RANKS)
            else:
                slots, held = entries, entries >= 0
                entries = tl.load(selection + places + N, places + N < high, -1)
            values = read_vectors(latents, slots.to(tl.int64), held, query.dtype, KIND, LATENT, LATENT, L)
            rotated_keys = read_vectors(keys, slots.to(tl.int64), held, query.dtype, KIND, DIM, DIM, D)
            scores = dot(query, tl.trans(values), tl.zeros((H, N), tl.float32))
            scores = dot(rotated_query, tl.trans(rotated_keys), scores)
            scores = tl.where(held[None, :], scores * (scale * LOG2_E), -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
            mixed = dot(narrow(weights, query.dtype), values, mixed * fading)
            peak, mass = new_peak, mass * fading + weights
        total = tl.sum(mass, 1)
        if parts == 1:
            divisor = divisor_of(peak, total, None, log_masses, rows, wanted)
            put(out + rows[:, None] * LATENT + columns, mixed * (1 / divisor)[:, None], mask)
        else:
            entry = first_entry(token, first_program) + part
            store_part(splits, entry * heads + head, peak, total, mixed, wanted, LATENT)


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
    """The indexer's scores of N places of one token's context, and in `found` their slots, H heads at a time."""
    start, token = tl.program_id(0) * N, first + tl.program_id(1)
    places = start + tl.arange(0, N)
    count, fork = _visited(token, tokens, forks, spans, SPANS, RANK, RANKS)
    blocks = tokens.blocks + tl.load(tokens.tables + token)
    path = None if forks is None else tokens.blocks + tl.load(forks + 2 * token + 1)
    context = positions_at(places, None if spans is None else spans + token * (2 * SPANS), 0, fork, SPANS, RANK, RANKS)
    found_entries = entries_at(context, places < count, blocks, path, fork, RANKS)
    slots, held = slots_of(found_entries, context, places < count, path, fork, RANK, RANKS)
    slots = tl.where(held, slots, -1)
    wait_for_inputs()
    totals = tl.zeros((N,), tl.float32)
    if start < count:
        own = read_vectors(keys, slots.to(tl.int64), held, queries.dtype.element_ty, KIND, DIM, DIM, D)
        for first_head in range(0, heads, H):
            head, columns = first_head + tl.arange(0, H)[:, None], tl.arange(0, D)[None, :]
            entries = token.to(tl.int64) * heads + head
            query = tl.load(queries + entries * DIM + columns, (head < heads) & (columns < DIM), 0.0)
            products = tl.maximum(dot(query, tl.trans(own), tl.zeros((H, N), tl.float32)), 0.0)
            totals += tl.sum(products * tl.load(weights + entries, head < heads, 0.0).to(tl.float32), 0)
    targets = tl.program_id(1).to(tl.int64) * width + places
    tl.store(scores + targets, tl.where(slots >= 0, totals, -float("inf")), places < width)
    tl.store(found + targets, slots, places < width)
