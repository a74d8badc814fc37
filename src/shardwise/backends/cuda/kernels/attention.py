"""Rotating and storing keys, and attending over the paged cache. `cache` is a `Cache`, and `tokens` a `Tokens`.

The cache is split by position over RANKS ranks, usually one, and RANK has only the slots that it keeps.
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import dot, from_fp8, narrow, plus_2_23, put, tanh, to_fp8, to_int8
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.positions import index_of, kept_slot, position_of
from shardwise.backends.cuda.kernels.rows import scale_and_shift, spread
from shardwise.backends.interface import BLOCK_TOKENS

_PAGE = tl.constexpr(BLOCK_TOKENS)
_LOWEST = tl.constexpr(-1e30)  # a running maximum starts here, since minus infinity less itself is NaN


@triton.jit
def rotated(
    starts: tl.tensor,
    norm: tl.tuple,
    rotation: tl.tuple,
    token: tl.tensor,
    tokens: tl.tuple,
    CENTERED: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """[heads, D], from the start of each head. CENTERED is None if there is no norm."""
    columns = tl.arange(0, D)[None, :]
    held = columns < DIM
    x = tl.load(starts + columns, held, 0.0).to(tl.float32)
    if CENTERED is not None:
        mean, inverse = spread(x, held, DIM, norm.epsilon, CENTERED)
        x = scale_and_shift((x - mean) * inverse, norm, columns, held)
    if rotation is not None:
        partners = tl.load(rotation.partners + columns, held, 0)
        partner = tl.load(starts + partners, held, 0.0).to(tl.float32)
        if CENTERED is not None:
            partner = scale_and_shift((partner - mean) * inverse, norm, partners, held)
        is_long = tl.load(tokens.lengths + token) > rotation.short_length
        frequencies = tl.load(rotation.frequencies + is_long.to(tl.int32) * DIM + columns, held, 0.0)
        position = tl.load(tokens.positions + token)
        if tokens.coordinates is not None:
            axes = tl.load(rotation.axes + columns, held, -1)
            position = tl.where(axes < 0, position, tl.load(tokens.coordinates + token * 3 + axes, axes >= 0, 0))
        angles = position.to(tl.float32) * frequencies
        turned = x * tl.cos(angles) + partner * tl.where(partners > columns, -1.0, 1.0) * tl.sin(angles)
        x = tl.where(partners == columns, x, turned * rotation.scale)
    return tl.where(held, x, 0.0)


@triton.jit
def _places(
    cache: tl.tuple, vectors: tl.tensor, columns: tl.tensor, DIM: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """A head wider than the cache's PART lies in several of its heads."""
    if PART == DIM:
        return cache.items + vectors * DIM + columns
    else:
        return cache.items + (vectors + columns // PART * 2 * cache.slots) * PART + columns % PART


@triton.jit
def store_vectors(
    cache: tl.tuple,
    vectors: tl.tensor,
    x: tl.tensor,
    wanted: tl.tensor,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    columns = tl.arange(0, x.shape[1])[None, :]
    places, mask = _places(cache, vectors, columns, DIM, PART), wanted & (columns < DIM)
    if KIND == "dense":
        put(places, x, mask)
    else:
        # Adding 0 * x carries a NaN into the scale, which tl.max would drop.
        largest = tl.max(tl.abs(x), 1, keep_dims=True) + tl.sum(x * 0.0, 1, keep_dims=True)
        scales = largest / (127.0 if KIND == "int8" else 448.0)
        tl.store(cache.scales + vectors, scales, wanted)
        x *= tl.where(scales > 1e-30, 1 / scales, 0.0)
        tl.store(places, to_int8(x) if KIND == "int8" else to_fp8(x), mask)


@overlapped
@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tuple,
    tokens: tl.tuple,
    rotation: tl.tuple,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    value_norm: tl.tuple,
    scaling: tl.tuple,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    QUERY_CENTERED: tl.constexpr,
    KEY_CENTERED: tl.constexpr,
    VALUE_CENTERED: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """H of a token's query heads, or in the later programs, H of its KV heads."""
    wait_for_inputs()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * H
    row, columns = qkv + token * (heads + 2 * kv_heads) * DIM, tl.arange(0, D)[None, :]
    if first < heads:
        own = first + tl.arange(0, H)[:, None]
        x = rotated(row + tl.minimum(own, heads - 1) * DIM, query_norm, rotation, token, tokens, QUERY_CENTERED, DIM, D)
        if scaling is not None:
            periods = (tl.load(tokens.positions + token) + scaling.offset) // scaling.period
            x *= 1 + scaling.factor * tl.log(1 + periods.to(tl.float32))
        put(queries + (token * heads + own) * DIM + columns, x, (own < heads) & (columns < DIM))
    else:
        own = first - (heads + H - 1) // H * H + tl.arange(0, H)[:, None]
        starts = row + (heads + tl.minimum(own, kv_heads - 1)) * DIM
        slot = tl.where(own < kv_heads, kept_slot(tl.load(tokens.slots + token), RANK, RANKS), -1)
        wanted, vectors = slot >= 0, own.to(tl.int64) * (2 * DIM // PART) * cache.slots + slot
        keys = rotated(starts, key_norm, rotation, token, tokens, KEY_CENTERED, DIM, D)
        store_vectors(cache, vectors, keys, wanted, KIND, DIM, PART)
        values = rotated(starts + kv_heads * DIM, value_norm, None, token, tokens, VALUE_CENTERED, DIM, D)
        store_vectors(cache, vectors + cache.slots, values, wanted, KIND, DIM, PART)


@triton.jit
def read_vectors(
    cache: tl.tuple,
    vectors: tl.tensor,
    held: tl.tensor,
    DTYPE: tl.constexpr,
    KIND: tl.constexpr,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, D)[None, :]
    items = tl.load(_places(cache, vectors[:, None], columns, DIM, PART), held[:, None] & (columns < DIM), 0.0)
    if KIND != "dense":
        levels = plus_2_23(items) - 8388736.0 if KIND == "int8" else from_fp8(items)
        return narrow(levels * tl.load(cache.scales + vectors, held, 0.0)[:, None], DTYPE)
    elif items.dtype == DTYPE:
        return items
    else:
        return narrow(items.to(tl.float32), DTYPE)


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    return position // window * window if ALIGNED else tl.maximum(position + 1 - window, 0)


@triton.jit
def span_of(
    spans: tl.tensor, index: tl.constexpr, earliest: tl.tensor, fork: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr
) -> tl.tuple:
    """The start and the length of its part from position `earliest` on, as `index_of` counts."""
    start = index_of(tl.maximum(tl.load(spans + 2 * index), earliest), fork, RANK, RANKS)
    return start, tl.maximum(index_of(tl.load(spans + 2 * index + 1), fork, RANK, RANKS) - start, 0)


@triton.jit
def indices_in(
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
def divisor_of(
    log_masses: tl.tensor, entries: tl.tensor, peak: tl.tensor, mass: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Stores the log of the sum of exp(score). A token that sees nothing here must get zeros, and not 0 / 0."""
    divisor = tl.where(mass == 0, 1.0, mass)
    tl.store(log_masses + entries, tl.where(mass == 0, -float("inf"), peak + tl.log(divisor)), wanted)
    return divisor


@overlapped
@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["log_masses"])
def attend(
    queries: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    partial: tl.tuple,
    cache: tl.tuple,
    tokens: tl.tuple,
    tiles: tl.tensor,
    groups: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    image_ends: tl.tensor,
    forks: tl.tensor,
    spans: tl.tensor,
    global_tokens: tl.tensor,
    SPANS: tl.constexpr,
    ALIGNED: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    KIND: tl.constexpr,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """T tokens by H heads that share a KV head, over N keys at a time.

    `tiles` has (first token, count) and `groups` has (KV head, first head, count). The grid's last axis counts
    the runs of T tokens within a tile, or with `partial`, the parts of a single token's context.
    `image_ends`, `forks` and `spans` are a Batch's. Only single tokens have forks. ALIGNED is for the window.
    """
    wait_for_inputs()
    group, tile, part = groups + tl.program_id(0) * 3, tiles + tl.program_id(1) * 2, tl.program_id(2)
    skipped = part * T if partial is None else 0
    first, count = tl.load(tile) + skipped, tl.minimum(tl.load(tile + 1) - skipped, T)
    if count > 0:
        rows, columns = tl.arange(0, T * H), tl.arange(0, D)[None, :]
        step, head = tl.minimum(rows // H, count - 1), tl.load(group + 1) + rows % H
        wanted = (rows // H < count) & (rows % H < tl.load(group + 2))
        places = ((first + step).to(tl.int64) * heads + head)[:, None] * DIM + columns
        mask = wanted[:, None] & (columns < DIM)
        query = tl.load(queries + places, mask, 0.0)
        position, blocks = tl.load(tokens.positions + first), tokens.blocks + tl.load(tokens.tables + first)
        earliest, end = 0 if window is None else _first_seen(position, window, ALIGNED), position + count
        if image_ends is not None:
            ends, end = tl.load(image_ends + first + step)[:, None], tl.load(image_ends + first + count - 1)
        fork = end
        if forks is not None:
            fork, path = tl.load(forks + 2 * first), tokens.blocks + tl.load(forks + 2 * first + 1)
        low = 0 if window is None else index_of(earliest, fork, RANK, RANKS)
        high = index_of(end, fork, RANK, RANKS)
        if spans is not None:
            # The first token's spans, with the last drawn out, hold all that the others see. The loop counts in those.
            own_spans = spans + first * (2 * SPANS)
            low, high = 0, high - index_of(position + 1, fork, RANK, RANKS)
            for index in tl.static_range(SPANS):
                high += span_of(own_spans, index, earliest, fork, RANK, RANKS)[1]
            common_stop = tl.maximum(tl.load(own_spans + 2 * SPANS - 2), global_tokens)
            local_starts = tl.load(own_spans + step * (2 * SPANS) + 2 * SPANS - 2)[:, None]
        if partial is not None:
            share = tl.cdiv(high - low, splits * N) * N
            low += part * share
            high = tl.minimum(high, low + share)
        if slopes is not None:
            slope = tl.load(slopes + head, wanted, 0.0)[:, None]
        keys_start = tl.load(group).to(tl.int64) * (2 * DIM // PART) * cache.slots
        peak, mass = tl.full((T * H,), _LOWEST, tl.float32), tl.zeros((T * H,), tl.float32)
        mixed = tl.zeros((T * H, D), tl.float32)
        for start in range(low, high, N):
            context = start + tl.arange(0, N)
            held = context < high
            if spans is not None:
                context = indices_in(own_spans, context, earliest, fork, SPANS, RANK, RANKS)
            context = position_of(context, fork, RANK, RANKS)
            vectors = keys_start + tl.load(blocks + context // (_PAGE * RANKS), held, 0) * _PAGE + context % _PAGE
            if forks is not None:
                is_forked = held & (context >= fork)
                slots = kept_slot(tl.load(path + context, is_forked, 0), RANK, RANKS)
                vectors = tl.where(is_forked, keys_start + slots, vectors)
                if RANKS > 1:
                    held &= (context < fork) | (slots >= 0)
            keys = read_vectors(cache, vectors, held, query.dtype, KIND, PART, DIM, D)
            scores = dot(query, tl.trans(keys), tl.zeros((T * H, N), tl.float32)) * scale
            distance = (position + step)[:, None] - context[None, :]
            if soft_cap is not None:
                scores = soft_cap * tanh(scores / soft_cap)
            if slopes is not None:
                scores -= slope * distance.to(tl.float32)
            is_seen = distance >= 0 if image_ends is None else context[None, :] < ends
            if forks is not None and RANKS > 1:
                is_seen &= held[None, :]
            if window is not None:
                is_seen &= context[None, :] >= _first_seen(position + step, window, ALIGNED)[:, None]
            if spans is not None and T > 1:
                is_seen &= (context[None, :] < common_stop) | (context[None, :] >= local_starts)
            scores = tl.where(is_seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            values = read_vectors(cache, vectors + cache.slots, held, query.dtype, KIND, PART, DIM, D)
            mixed = dot(narrow(weights, query.dtype), values, mixed * fading[:, None])
            peak, mass = new_peak, mass * fading + tl.sum(weights, 1)
        if partial is None:
            if sinks is not None:
                mass += tl.exp(tl.load(sinks + head, wanted, 0.0) - peak)
            if log_masses is not None:
                mass = divisor_of(log_masses, (first + step) * heads + head, peak, mass, wanted)
            put(out + places, mixed / mass[:, None], mask)
        else:
            entries = (tl.program_id(1) * heads + head) * splits + part
            tl.store(partial.peaks + entries, peak, wanted)
            tl.store(partial.masses + entries, mass, wanted)
            tl.store(partial.mixed + entries[:, None] * DIM + columns, mixed, mask)


@overlapped
@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["log_masses"])
def merge(
    partial: tl.tuple,
    out: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Joins the parts of one token's context, for one head."""
    wait_for_inputs()
    head, tile, parts, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, SPLITS), tl.arange(0, D)
    if tl.load(tiles + tile * 2 + 1) == 0:
        return
    entries, held = (tile * heads + head) * splits + parts, parts < splits
    peaks = tl.load(partial.peaks + entries, held, _LOWEST)
    peak, entry = tl.max(peaks), tl.load(tiles + tile * 2).to(tl.int64) * heads + head
    weights = tl.exp(peaks - peak)
    mixed = tl.load(partial.mixed + entries[:, None] * DIM + columns[None, :], held[:, None] & (columns < DIM), 0.0)
    mass = tl.sum(tl.load(partial.masses + entries, held, 0.0) * weights)
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + head) - peak)
    if log_masses is not None:
        mass = divisor_of(log_masses, entry, peak, mass, None)
    put(out + entry * DIM + columns, tl.sum(mixed * weights[:, None], 0) / mass, columns < DIM)


@triton.jit
def copy_blocks(items: tl.tensor, copies: tl.tensor, blocks: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr) -> None:
    """Within one head's keys, values or scales, in blocks of SIZE. `copies` has a count, sources and targets."""
    each, count = tl.arange(0, N), tl.load(copies)
    places = items + tl.program_id(0).to(tl.int64) * blocks * SIZE + each
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        source, target = tl.load(copies + 1 + index).to(tl.int64), tl.load(copies + 1 + count + index).to(tl.int64)
        tl.store(places + target * SIZE, tl.load(places + source * SIZE, each < SIZE), each < SIZE)
