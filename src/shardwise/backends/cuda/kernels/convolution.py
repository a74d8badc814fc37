"""A causal depthwise convolution."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate
from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, prefetch_each, wait_for_inputs
from shardwise.backends.cuda.kernels.segments import segment_at, segments_of, turn_at


@triton.jit
def _inputs(
    x: tl.tensor,
    stride: tl.tensor,
    newest: tl.tensor,
    channels: tl.tensor,
    start: tl.tensor,
    steps: tl.tensor,
    held: tl.tensor,
    oldest: tl.tensor,
) -> tl.tensor:
    """Of the tokens `start + steps`. Those before the segment's first lie in the state, which ends at `newest`."""
    tokens = start + steps
    own = tl.load(x + tl.cast(start, tl.int64) * stride + steps * stride, held & (tokens >= 0), 0.0).to(tl.float32)
    return own + tl.load(newest + tokens * channels, held & (tokens < 0) & (tokens >= oldest), 0.0)


@triton.jit
def _sequence(
    x: tl.tensor,
    out: tl.tensor,
    filters: tl.tuple,
    segments: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    stride: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    TAPS: tl.constexpr,
    HISTORY: tl.constexpr,
    T: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Only the program with the first turn touches the state, so if there are others, T is at least HISTORY."""
    weight, bias, states, channels = filters.weight, filters.bias, filters.states, filters.channels
    columns, rows = (tl.program_id(1) * N + tl.arange(0, N))[None, :], tl.arange(0, HISTORY)[:, None]
    row, count, source, target = segment_at(segments, first, stop)
    held, history, turn = columns < channels, (TAPS - 1) * channels, 0 if T == 1 else turn_at(row, T)
    is_kept = held & (rows < tl.where(turn == 0, TAPS - 1, 0))
    if T == 1:
        prefetch_each(states + tl.maximum(source, 0).to(tl.int64) * history + rows * channels + columns, is_kept)
        prefetch_each(weight + rows * channels + columns, is_kept)
        prefetch_each(weight + history + columns, held)
        wait_for_inputs()
    for index in range(first, stop):
        own, newest = x + row.to(tl.int64) * stride + columns, states + (source + 1).to(tl.int64) * history + columns
        oldest = -TAPS * tl.minimum(source + 1, 1)  # with no source, there are no earlier tokens
        kept = _inputs(own, stride, newest, channels, count + 1 - TAPS, rows, is_kept, oldest)
        for start in range(turn * T, count, tl.num_programs(0) * T):
            steps = tl.arange(0, T)[:, None]
            is_real, total = held & (steps < count - start), tl.zeros((T, N), tl.float32)
            for tap in tl.static_range(TAPS):
                inputs = _inputs(own, stride, newest, channels, start + (tap + 1 - TAPS), steps, is_real, oldest)
                total += inputs * tl.load(weight + tap * channels + columns, held, 0.0)
            if bias is not None:
                total += tl.load(bias + columns, held, 0.0)
            places = out + (row + start).to(tl.int64) * channels + (steps * channels + columns)
            put(places, activate(total, FUNCTION, parameters), is_real)
        tl.debug_barrier()  # the target may be the source, and the next segment may read it
        tl.store(states + target.to(tl.int64) * history + rows * channels + columns, kept, is_kept)
        tl.debug_barrier()
        row, count, source, target = segment_at(segments, index + 1, stop)


@overlapped
@triton.jit
def convolve(
    x: tl.tensor,
    out: tl.tensor,
    filters: tl.tuple,
    sequences: tl.tensor,
    segments: tl.tensor,
    stride: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    TAPS: tl.constexpr,
    HISTORY: tl.constexpr,
    T: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """T tokens at a time, and if those are several, `sequences` is a Batch's `prompts`.

    The grid counts turns, N channels, and sequences. HISTORY is TAPS - 1, rounded up to a power of two.
    """
    if T == 1:
        first, stop = segments_of(sequences, tl.program_id(2))
        _sequence(x, out, filters, segments, first, stop, stride, parameters, FUNCTION, TAPS, HISTORY, T, N)
    else:
        wait_for_inputs()
        for prompt in range(tl.program_id(2), tl.load(sequences), tl.num_programs(2)):
            first, stop = segments_of(sequences + 1, prompt)
            _sequence(x, out, filters, segments, first, stop, stride, parameters, FUNCTION, TAPS, HISTORY, T, N)
