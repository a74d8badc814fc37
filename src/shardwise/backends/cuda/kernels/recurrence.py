"""Gated delta net and Mamba-2. A program keeps some columns of one head's state in registers, for one sequence."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.interface import UNIT_EPSILON

_UNIT_EPSILON = tl.constexpr(UNIT_EPSILON)
_FEW_TOKENS = tl.constexpr(4)  # that are quicker one by one than as a run


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # 1 + small would round most of it away
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _read(
    inputs: tl.tuple, layer: tl.tuple, rows: tl.tensor, is_real: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Queries, keys, values, log decays and gains, each [rows, ...]. Rows that are not real change no state."""
    head, dims = tl.program_id(1), tl.arange(0, K)[None, :]
    row, held = inputs.qkv + rows * inputs.qkv_stride, is_real & (dims < layer.key_dim)
    vectors = row + tl.load(layer.group_of + head) * layer.key_dim + dims
    queries = tl.load(vectors, held, 0.0).to(tl.float32)
    keys = tl.load(vectors + layer.key_width, held, 0.0).to(tl.float32)
    places = row + 2 * layer.key_width + head * layer.value_dim + columns
    values = tl.load(places, is_real & (columns < layer.value_dim), 0.0).to(tl.float32)
    steps = inputs.steps + rows * inputs.steps_stride + inputs.first_step + head
    step = _softplus(tl.load(steps, is_real, 0.0).to(tl.float32) + tl.load(layer.step_biases + head))
    gains = tl.minimum(tl.maximum(step, layer.least_step), layer.most_step)
    log_decays = tl.where(is_real, -tl.load(layer.rates + head) * gains, 0.0)
    if layer.skips is None:
        gains = tl.sigmoid(tl.load(steps - tl.num_programs(1), is_real, 0.0).to(tl.float32))
        queries *= tl.rsqrt((tl.sum(queries * queries, 1, keep_dims=True) + _UNIT_EPSILON) * layer.key_dim)
        keys *= tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) + _UNIT_EPSILON)
    return queries, keys, values, log_decays, gains


@triton.jit
def _token(state: tl.tensor, read: tl.tuple, DELTA_RULE: tl.constexpr) -> tl.tuple:
    query, key, value, log_decay, gain = read
    state *= tl.exp(log_decay)
    if DELTA_RULE:
        value -= tl.sum(tl.trans(key) * state, 0, keep_dims=True)
    state += tl.trans(key) * (gain * value)
    return tl.sum(tl.trans(query) * state, 0, keep_dims=True), state


@triton.jit
def _inverse(lower: tl.tensor, T: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, by doubling the inverted blocks on the diagonal.

    A series in the triangle's powers would cancel badly where a key repeats.
    """
    apart = tl.arange(0, T)[:, None] ^ tl.arange(0, T)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    size = 2
    while size < T:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def _run(
    state: tl.tensor, read: tl.tuple, DELTA_RULE: tl.constexpr, T: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """The chunked form, as in the reference backend."""
    queries, keys, values, log_decays, gains = read
    i, j = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    sums = tl.where(i > j, log_decays, 0.0)
    between = tl.where(i >= j, tl.exp(tl.cumsum(sums, 0)), 0.0)
    from_start, to_end = tl.exp(tl.cumsum(log_decays, 0)), tl.exp(tl.sum(sums, 0))[:, None]
    if DELTA_RULE:
        overlaps = tl.where(i > j, gains * between * tl.dot(keys, tl.trans(keys), input_precision=PRECISION), 0.0)
        errors = gains * (values - from_start * tl.dot(keys, state, input_precision=PRECISION))
        updates = tl.dot(_inverse(overlaps, T, PRECISION), errors, input_precision=PRECISION)
    else:
        updates = gains * values
    scores = between * tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    out = tl.dot(
        scores, updates, from_start * tl.dot(queries, state, input_precision=PRECISION), input_precision=PRECISION
    )
    state *= tl.exp(tl.sum(log_decays))
    return out, tl.dot(tl.trans(keys), to_end * updates, state, input_precision=PRECISION)


@triton.jit
def _write(
    out: tl.tensor,
    layer: tl.tuple,
    rows: tl.tensor,
    is_real: tl.tensor,
    columns: tl.tensor,
    mixed: tl.tensor,
    values: tl.tensor,
) -> None:
    head = tl.program_id(1)
    if layer.skips is not None:
        mixed += tl.load(layer.skips + head) * values
    put(
        out + (rows * tl.num_programs(1) + head) * layer.value_dim + columns,
        mixed,
        is_real & (columns < layer.value_dim),
    )


@overlapped
@triton.jit
def recur(
    inputs: tl.tuple,
    layer: tl.tuple,
    sequences: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    DELTA_RULE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """By sequence, head and V columns. Long segments go in runs of T tokens, unless T is 1."""
    wait_for_inputs()
    head, heads = tl.program_id(1), tl.num_programs(1)
    dims, columns = tl.arange(0, K)[:, None], tl.program_id(2) * V + tl.arange(0, V)[None, :]
    places = (head * layer.key_dim + dims) * layer.value_dim + columns
    held, slot_size = (dims < layer.key_dim) & (columns < layer.value_dim), heads * layer.key_dim * layer.value_dim
    first = tl.load(sequences + 2 * tl.program_id(0))
    state, kept = tl.zeros((K, V), tl.float32), -1  # the slot that `state` equals
    for index in range(first, first + tl.load(sequences + 2 * tl.program_id(0) + 1)):
        row, source = tl.load(segments + 4 * index), tl.load(segments + 4 * index + 2)
        stop = row + tl.load(segments + 4 * index + 1)
        if source < 0:
            state = tl.zeros((K, V), tl.float32)
        elif source != kept:
            tl.debug_barrier()
            state = tl.load(layer.states + source.to(tl.int64) * slot_size + places, held, 0.0)
        if T > 1:
            while stop - row > _FEW_TOKENS:
                run = (row + tl.arange(0, T)[:, None]).to(tl.int64)
                several = _read(inputs, layer, run, run < stop, columns, K)
                results, state = _run(state, several, DELTA_RULE, T, PRECISION)
                _write(out, layer, run, run < stop, columns, results, several[2])
                row += T
        for token in range(row, stop):
            rows = (token + tl.zeros((1, 1), tl.int32)).to(tl.int64)
            one = _read(inputs, layer, rows, rows < stop, columns, K)
            result, state = _token(state, one, DELTA_RULE)
            _write(out, layer, rows, rows < stop, columns, result, one[2])
        kept = tl.load(segments + 4 * index + 3)
        tl.store(layer.states + kept.to(tl.int64) * slot_size + places, state, held)
