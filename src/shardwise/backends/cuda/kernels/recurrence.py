"""Gated delta net and Mamba-2. A program keeps some columns of one head's state in registers, for one sequence."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.segments import segment_at, segments_of
from shardwise.backends.interface import UNIT_EPSILON

_UNIT_EPSILON = tl.constexpr(UNIT_EPSILON)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # 1 + small would round most of it away
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def head_of(inputs: tl.tuple, layer: tl.tuple) -> tl.tuple:
    """This program's: where its first query and value lie, and its rate, step bias and skip."""
    head = tl.program_id(1)
    queries = inputs.qkv + tl.load(layer.group_of + head) * layer.key_dim
    values = inputs.qkv + 2 * layer.key_width + head * layer.value_dim
    skip = 0.0 if layer.skips is None else tl.load(layer.skips + head)
    return queries, values, tl.load(layer.rates + head), tl.load(layer.step_biases + head), skip


@triton.jit
def gates_of(
    inputs: tl.tuple, layer: tl.tuple, rows: tl.tensor, is_real: tl.tensor, rate: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Log decays and gains. Rows that are not real do not decay."""
    places = inputs.steps + rows * inputs.steps_stride + inputs.first_step + tl.program_id(1)
    step = tl.load(places, is_real, 0.0).to(tl.float32)
    if layer.skips is None:
        strength = tl.load(places - tl.num_programs(1), is_real, 0.0).to(tl.float32)
    step = tl.minimum(tl.maximum(_softplus(step + bias), layer.least_step), layer.most_step)
    return tl.where(is_real, -rate * step, 0.0), tl.sigmoid(strength) if layer.skips is None else step


@triton.jit
def unit_factors(query_squares: tl.tensor, key_squares: tl.tensor, key_dim: tl.tensor) -> tl.tuple:
    """For the delta rule."""
    return tl.rsqrt((query_squares + _UNIT_EPSILON) * key_dim), tl.rsqrt(key_squares + _UNIT_EPSILON)


@triton.jit
def state_places(layer: tl.tuple, slot: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """With their mask, which is empty for no slot."""
    dims, columns = tl.arange(0, K)[:, None], tl.program_id(0) * V + tl.arange(0, V)[None, :]
    start = layer.states + (slot.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * layer.key_dim * layer.value_dim
    held = (dims < tl.where(slot < 0, 0, layer.key_dim)) & (columns < layer.value_dim)
    return start + (dims * layer.value_dim + columns), held


@triton.jit
def read_state(layer: tl.tuple, slot: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """No other kernel of the step writes a sequence's first source, so reading that need not wait."""
    places, held = state_places(layer, slot, K, V)
    return tl.load(places, held, 0.0)


@overlapped
@triton.jit
def recur(
    inputs: tl.tuple,
    layer: tl.tuple,
    sequences: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Token by token. The grid counts V columns, heads and sequences."""
    queries, values, rate, bias, skip = head_of(inputs, layer)
    first, stop = segments_of(sequences, tl.program_id(2))
    row, count, source, target = segment_at(segments, first, stop)
    dims, columns = tl.arange(0, K)[:, None], tl.program_id(0) * V + tl.arange(0, V)[None, :]
    state = read_state(layer, source, K, V)
    wait_for_inputs()
    for index in range(first, stop):
        for step in range(count):  # Triton 3.6 would keep the first segment's row, were that only in the bounds
            token = row + step
            start = tl.cast(token, tl.int64) * inputs.qkv_stride
            query = tl.load(queries + start + dims, dims < layer.key_dim, 0.0).to(tl.float32)
            key = tl.load(queries + start + layer.key_width + dims, dims < layer.key_dim, 0.0).to(tl.float32)
            value = tl.load(values + start + columns, columns < layer.value_dim, 0.0).to(tl.float32)
            log_decay, gain = gates_of(inputs, layer, tl.cast(token, tl.int64), True, rate, bias)
            state *= tl.exp(log_decay)
            # The result comes from the state before its update, so that no sum waits for another.
            result, overlap = tl.sum(query * state, 0, keep_dims=True), tl.sum(query * key)
            if layer.skips is None:
                query_factor, key_factor = unit_factors(tl.sum(query * query), tl.sum(key * key), layer.key_dim)
                update = (value - key_factor * tl.sum(key * state, 0, keep_dims=True)) * (gain * key_factor)
                result = (result + overlap * update) * query_factor
            else:
                update = value * gain
                result += overlap * update + skip * value
            state += key * update
            own = (tl.cast(token, tl.int64) * tl.num_programs(1) + tl.program_id(1)) * layer.value_dim
            put(out + own + columns, result, columns < layer.value_dim)
        places, held = state_places(layer, target, K, V)
        tl.store(places, state, held)
        kept = target
        row, count, source, target = segment_at(segments, index + 1, stop)
        if (count > 0) & (source != kept):
            tl.debug_barrier()
            state = read_state(layer, source, K, V)
