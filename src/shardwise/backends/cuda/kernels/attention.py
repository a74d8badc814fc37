"""Attention over the paged cache. `cache` is a `Pages`, and `tokens` a `Tokens`."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import dot, narrow, put, tanh
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.pages import read_vectors
from shardwise.backends.cuda.kernels.positions import entries_at, index_of, kept_slot, positions_at, slots_of, span_of
from shardwise.backends.cuda.kernels.rotary import query_factor, read_heads, rotated, store_heads, turn_of
from shardwise.backends.cuda.kernels.splits import (
    LOG2_E,
    LOWEST,
    dealt,
    divisor_of,
    first_entry,
    part_of,
    parts_alone,
    store_part,
)


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    return position // window * window if ALIGNED else tl.maximum(position + 1 - window, 0)


@overlapped
@triton.jit(do_not_specialize=["tile_count", "spare"], do_not_specialize_on_alignment=["log_masses"])
def attend(
    queries: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.tuple,
    tile_count: tl.tensor,
    spare: tl.tensor,
    cache: tl.tuple,
    tokens: tl.tuple,
    groups: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    image_ends: tl.tensor,
    forks: tl.tensor,
    spans: tl.tensor,
    global_tokens: tl.tensor,
    SPANS: tl.constexpr,
    ALIGNED: tl.constexpr,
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
    T: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
    STORES: tl.constexpr,
) -> None:
    """T tokens by H heads that share a KV head, over one part of their context, N keys at a time.

    `groups` has (KV head, first head, count). The grid counts those, a tile's runs of T tokens, and tiles or parts.
    `image_ends`, `forks` and `spans` are a Batch's. Only single tokens have forks. ALIGNED is for the window.
    With STORES, the step has one token, `queries` is its whole row, and this does the work of `rotate_and_store` too.
    """
    group, skipped = groups + tl.program_id(0) * 3, tl.program_id(1) * T
    kv_head, first_head, head_count = tl.load(group), tl.load(group + 1), tl.load(group + 2)
    if STORES:  # with no table to consult first, the loads of the token's own tables are in flight together
        tile, first_program, first, count = 0, 0, 0, 1
        position, table, own_slot = tl.load(tokens.positions), tl.load(tokens.tables), tl.load(tokens.slots)
        turn = turn_of(rotation, 0, tokens, PAIRS, INTERLEAVED, D)
        parts = parts_alone(splits, position + 1, spare)
    else:
        tile, first_program, parts = dealt(splits, tile_count, spare, tl.program_id(2), True)
        first = tl.load(splits.tiles + 2 * tile) + skipped
        count = tl.minimum(tl.load(splits.tiles + 2 * tile + 1) - skipped, T)
        position, table = tl.load(tokens.positions + first, count > 0, 0), tl.load(tokens.tables + first, count > 0, 0)
    part = tl.program_id(2) - first_program
    if (part < parts) & (count > 0):
        rows, columns = tl.arange(0, T * H), tl.arange(0, D)[None, :]
        step, head = tl.minimum(rows // H, count - 1) if T > 1 else rows * 0, first_head + rows % H
        wanted = (rows // H < count) & (rows % H < head_count)
        blocks = tokens.blocks + table
        earliest, end = 0 if window is None else _first_seen(position, window, ALIGNED), position + count
        if image_ends is not None:
            ends, end = tl.load(image_ends + first + step)[:, None], tl.load(image_ends + first + count - 1)
        fork = end if forks is None else tl.load(forks + 2 * first)
        path = None if forks is None else tokens.blocks + tl.load(forks + 2 * first + 1)
        low = 0 if window is None else index_of(earliest, fork, RANK, RANKS)
        last, own_spans = index_of(end, fork, RANK, RANKS), None if spans is None else spans + first * (2 * SPANS)
        if spans is not None:
            # The first token's spans, with the last drawn out, hold all that the others see. The loop counts in those.
            low, last = 0, last - index_of(position + 1, fork, RANK, RANKS)
            for index in tl.static_range(SPANS):
                last += span_of(own_spans, index, earliest, fork, RANK, RANKS)[1]
            common_stop = tl.maximum(tl.load(own_spans + 2 * SPANS - 2), global_tokens)
            local_starts = tl.load(own_spans + step * (2 * SPANS) + 2 * SPANS - 2)[:, None]
        low, high = part_of(low, last, part, parts, N)
        # All the tokens see the places between these two, which need no mask.
        clear_start, clear_stop = 0, index_of(position + 1, fork, RANK, RANKS)
        if window is not None:
            clear_start = index_of(_first_seen(position + count - 1, window, ALIGNED), fork, RANK, RANKS)
        if slopes is not None:
            slope = tl.load(slopes + head, wanted, 0.0)[:, None]
        keys_start, places = kv_head.to(tl.int64) * (2 * DIM // PART) * cache.slots, low + tl.arange(0, N)
        context = positions_at(places, own_spans, earliest, fork, SPANS, RANK, RANKS)
        entries = entries_at(context, places < high, blocks, path, fork, RANKS)
        out_rows, mask = (first + step).to(tl.int64) * heads + head, wanted[:, None] & (columns < DIM)
        if STORES:
            one = tl.zeros((1, 1), tl.int32)
            slot = tl.where(high == last, kept_slot(own_slot, RANK, RANKS), -1) + one
            own_key = queries + (heads + kv_head + one) * DIM
            wait_for_inputs()
            read_query = read_heads(queries + tl.minimum(head, heads - 1)[:, None] * DIM, PAIRS, INTERLEAVED, DIM, D)
            read_key = read_heads(own_key, PAIRS, INTERLEAVED, DIM, D)
            read_value = read_heads(own_key + kv_heads * DIM, 0, False, DIM, D)
            query = rotated(read_query, query_norm, turn, QUERY_CENTERED, PAIRS, INTERLEAVED, DIM)
            query = narrow(query * query_factor(scaling, position), queries.dtype.element_ty)
            key = rotated(read_key, key_norm, turn, KEY_CENTERED, PAIRS, INTERLEAVED, DIM)
            value = rotated(read_value, value_norm, turn, VALUE_CENTERED, 0, False, DIM)
            store_heads(key, value, cache, kv_head + one, slot, KIND, PART, DIM)
            tl.debug_barrier()  # the last part reads them back, and no other does
        else:
            wait_for_inputs()
            query = tl.load(queries + out_rows[:, None] * DIM + columns, mask, 0.0)
        factor = scale * LOG2_E if soft_cap is None and slopes is None else LOG2_E
        # A single token's keys are spread over the warps, which add their masses up only once.
        peak, mass = tl.full((T * H,), LOWEST, tl.float32), tl.zeros((T * H, N if T == 1 else 1), tl.float32)
        mixed = tl.zeros((T * H, D), tl.float32)
        for start in range(low, high, N):
            places = start + tl.arange(0, N)
            context = positions_at(places, own_spans, earliest, fork, SPANS, RANK, RANKS)
            slots, held = slots_of(entries, context, places < high, path, fork, RANK, RANKS)
            following = positions_at(places + N, own_spans, earliest, fork, SPANS, RANK, RANKS)
            entries = entries_at(following, places + N < high, blocks, path, fork, RANKS)
            keys = read_vectors(cache, keys_start + slots, held, query.dtype, KIND, PART, DIM, D)
            scores = dot(query, tl.trans(keys), tl.zeros((T * H, N), tl.float32))
            if soft_cap is not None:
                scores = soft_cap * tanh(scores * (scale / soft_cap))
            elif slopes is not None:
                scores *= scale
            if slopes is not None:
                scores -= slope * ((position + step)[:, None] - context[None, :]).to(tl.float32)
            if T == 1:
                scores = tl.where(held[None, :], scores, -float("inf"))
            elif spans is not None or (start < clear_start) | (start + N > clear_stop):
                is_seen = context[None, :] < ((position + 1 + step)[:, None] if image_ends is None else ends)
                if window is not None:
                    is_seen &= context[None, :] >= _first_seen(position + step, window, ALIGNED)[:, None]
                if spans is not None:
                    is_seen &= (context[None, :] < common_stop) | (context[None, :] >= local_starts)
                scores = tl.where(is_seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights, fading = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
            values = read_vectors(cache, keys_start + cache.slots + slots, held, query.dtype, KIND, PART, DIM, D)
            mixed = dot(narrow(weights, query.dtype), values, mixed * fading)
            peak, mass = new_peak, mass * fading + (weights if T == 1 else tl.sum(weights, 1, keep_dims=True))
        total = tl.sum(mass, 1)
        if parts == 1:
            divisor = divisor_of(peak, total, None if sinks is None else sinks + head, log_masses, out_rows, wanted)
            put(out + out_rows[:, None] * DIM + columns, mixed * (1 / divisor)[:, None], mask)
        else:
            entry = (first_entry(tile, first_program) + part) * splits.tile_tokens + skipped
            store_part(splits, (entry + step) * heads + head, peak, total, mixed, wanted, DIM)
    elif tl.program_id(2) == 0:  # the other idle programs leave at once, and make room for the next kernel
        wait_for_inputs()
