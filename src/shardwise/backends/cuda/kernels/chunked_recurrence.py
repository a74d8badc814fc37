"""The recurrence over prompts in its chunked form, as in the reference backend: each segment in runs of T tokens.

All that does not depend on the state is worked out first, for every run at once. That leaves three products in a row
for each run. `runs` is a `Runs`, whose matrices have the type that the products take.

No product here has 64 rows, for which Triton would use Hopper's warp-group instructions. With several of those in one
kernel, Triton 3.6 made an illegal memory access at some sizes.
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import dot, narrow, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.recurrence import gates_of, head_of, read_state, state_places, unit_factors
from shardwise.backends.cuda.kernels.segments import segment_at, segments_of, turn_at


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision=PRECISION)
    else:
        return dot(a, b, total)


@triton.jit
def _inverse(lower: tl.tensor, T: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, by doubling the inverted blocks on the diagonal.

    A series in the triangle's powers would cancel badly where a key repeats.
    """
    DTYPE: tl.constexpr = tl.float32 if PRECISION == "ieee" else tl.float16  # as exact as tf32, for numbers near 1
    i, j, zeros = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :], tl.zeros((T, T), tl.float32)
    inverse, negated = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0)), (-lower).to(DTYPE)
    level = 1
    while (1 << level) < T:
        blocks, corners = inverse.to(DTYPE), tl.where((i >> level) ^ 1 == j >> level, negated, 0.0).to(DTYPE)
        inverse = dot(dot(blocks, corners, zeros).to(DTYPE), blocks, inverse)
        level += 1
    return inverse


@triton.jit
def _queries_and_keys(
    start: tl.tensor, stride: tl.tensor, layer: tl.tuple, is_real: tl.tensor, DTYPE: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    steps, dims = tl.arange(0, is_real.shape[0])[:, None], tl.arange(0, K)[None, :]
    places, held = start + (steps * stride + dims), is_real[:, None] & (dims < layer.key_dim)
    return tl.load(places, held, 0.0).to(DTYPE), tl.load(places + layer.key_width, held, 0.0).to(DTYPE)


@triton.jit
def _prepare(
    inputs: tl.tuple,
    layer: tl.tuple,
    head: tl.tuple,
    runs: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    first_query, _, rate, bias, _ = head
    rows, is_real = (row + tl.arange(0, T)).to(tl.int64), tl.arange(0, T) < count
    i, j, zeros = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :], tl.zeros((T, T), tl.float32)
    start = first_query + row.to(tl.int64) * inputs.qkv_stride
    queries, keys = _queries_and_keys(start, inputs.qkv_stride, layer, is_real, runs.scores.dtype.element_ty, K)
    log_decays, gains = gates_of(inputs, layer, rows, is_real, rate, bias)
    totals, total = tl.cumsum(log_decays, 0), tl.sum(log_decays)
    if keys.dtype == tl.float32:  # differences lose the last bits of a slow decay that follows a fast one
        terms = tl.where(i > j, log_decays[:, None], 0.0)
        # Triton 3.6 miscompiles tl.cumsum over some narrow matrices.
        between, to_end = dot(tl.where(i >= j, 1.0, 0.0), terms, zeros), tl.sum(terms, 0)
    else:
        between, to_end = totals[:, None] - totals[None, :], total - totals
    between = tl.exp(tl.where(i >= j, between, -float("inf")))
    entry, entries = row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, T) * tl.num_programs(1)
    places, factors = entries[:, None] * T + j, runs.factors + 4 * entry + 4 * entries
    if layer.skips is None:
        query_squares = tl.sum(tl.where(i == j, _dot(queries, tl.trans(queries), zeros, PRECISION), 0.0), 1)
        overlaps = _dot(keys, tl.trans(keys), zeros, PRECISION)
        key_squares = tl.sum(tl.where(i == j, overlaps, 0.0), 1)
        query_factors, key_factors = unit_factors(query_squares, key_squares, layer.key_dim)
    else:
        query_factors, key_factors = tl.full((T,), 1.0, tl.float32), gains
    between *= key_factors[None, :]
    if layer.skips is None:
        lower = tl.where(i > j, (gains * key_factors)[:, None] * between * overlaps, 0.0)
    scores = between * _dot(queries, tl.trans(keys), zeros, PRECISION) * query_factors[:, None]
    put(runs.scores + entry * T + places, scores, is_real[:, None])
    tl.store(factors, tl.exp(total), is_real)
    tl.store(factors + 1, tl.exp(totals) * query_factors, is_real)
    tl.store(factors + 2, tl.exp(to_end) * key_factors, is_real)
    if layer.skips is None:
        tl.store(factors + 3, tl.exp(totals) * key_factors, is_real)
        put(runs.solvers + entry * T + places, _inverse(lower, T, PRECISION) * gains[None, :], is_real[:, None])


@overlapped
@triton.jit
def prepare_runs(
    inputs: tl.tuple,
    layer: tl.tuple,
    prompts: tl.tensor,
    segments: tl.tensor,
    runs: tl.tuple,
    K: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The grid counts turns and heads."""
    head = head_of(inputs, layer)
    wait_for_inputs()
    for prompt in range(tl.load(prompts)):
        first, stop = segments_of(prompts + 1, prompt)
        for index in range(first, stop):
            row, count, _source, _target = segment_at(segments, index, stop)
            for start in tl.range(turn_at(row, T) * T, count, tl.num_programs(0) * T, disable_licm=True):
                _prepare(inputs, layer, head, runs, row + start, count - start, K, T, PRECISION)


@overlapped
@triton.jit
def recur_runs(
    inputs: tl.tuple,
    layer: tl.tuple,
    prompts: tl.tensor,
    segments: tl.tensor,
    runs: tl.tuple,
    out: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The grid counts V columns, heads, and programs that take the prompts in turn. All its matrices are transposed."""
    DTYPE: tl.constexpr = runs.scores.dtype.element_ty
    first_query, first_value, _, _, skip = head_of(inputs, layer)
    columns, steps = tl.program_id(0) * V + tl.arange(0, V)[:, None], tl.arange(0, T)[None, :]
    entries, zeros = steps * tl.num_programs(1), tl.zeros((V, T), tl.float32)
    places = entries * T + tl.arange(0, T)[:, None]
    wait_for_inputs()
    for prompt in range(tl.program_id(2), tl.load(prompts), tl.num_programs(2)):
        first, stop = segments_of(prompts + 1, prompt)
        for index in range(first, stop):
            row, count, source, target = segment_at(segments, index, stop)
            state = tl.trans(read_state(layer, source, K, V))
            for start in range(0, count, T):
                token, is_real = (row + start).to(tl.int64), start + tl.arange(0, T) < count
                offset, entry = token * inputs.qkv_stride, token * tl.num_programs(1) + tl.program_id(1)
                queries, keys = _queries_and_keys(first_query + offset, inputs.qkv_stride, layer, is_real, DTYPE, K)
                is_real, held = is_real[None, :], is_real[None, :] & (columns < layer.value_dim)
                values = tl.load(first_value + offset + (steps * inputs.qkv_stride + columns), held, 0.0).to(tl.float32)
                factors = runs.factors + 4 * entry + 4 * entries
                decay, query_factors = tl.load(runs.factors + 4 * entry), tl.load(factors + 1, is_real, 0.0)
                scores = tl.load(runs.scores + entry * T + places, is_real, 0.0)
                earlier = narrow(state, DTYPE)
                results = _dot(earlier, tl.trans(queries), zeros, PRECISION)
                if layer.skips is None:
                    recalled = _dot(earlier, tl.trans(keys), zeros, PRECISION) * tl.load(factors + 3, is_real, 0.0)
                    solver = tl.load(runs.solvers + entry * T + places, is_real, 0.0)
                    updates = _dot(narrow(values - recalled, DTYPE), solver, zeros, PRECISION)
                else:
                    updates = values
                weighted = narrow(updates * tl.load(factors + 2, is_real, 0.0), DTYPE)
                state = _dot(weighted, keys, state * decay, PRECISION)
                results = _dot(narrow(updates, DTYPE), scores, results * query_factors, PRECISION)
                if layer.skips is not None:
                    results += skip * values
                put(out + entry * layer.value_dim + (entries * layer.value_dim + columns), results, held)
            state_at, is_kept = state_places(layer, target, K, V)
            tl.store(state_at, tl.trans(state), is_kept)
            tl.debug_barrier()  # the next segment may read it
