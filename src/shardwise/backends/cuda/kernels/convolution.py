"""A causal depthwise convolution."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate
from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.segments import segment_at, segments_of, turn_at


@triton.jit
def _input(
    x: tl.tensor, stride: tl.tensor, columns: tl.tensor, channels: tl.tensor, token: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Zeros for a token outside the `count` rows."""
    held = columns < tl.where((token >= 0) & (token < count), channels, 0)
    return tl.load(x + tl.cast(token, tl.int64) * stride + columns, held, 0.0)


@triton.jit
def _history(
    x: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    filters: tl.tuple,
    source: tl.tensor,
    stop: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """The TAPS - 1 inputs before the token `stop`. Those before the segment's first lie in the state."""
    state, kept = (
        filters.states + source.to(tl.int64) * (TAPS - 1) * filters.channels,
        tl.where(source < 0, 0, TAPS - 1),
    )
    history: tl.tuple = ()
    for index in tl.static_range(TAPS - 1):
        own = _input(x, stride, columns, filters.channels, stop + (index + 1 - TAPS), stop).to(tl.float32)
        history += (own + _input(state, filters.channels, columns, filters.channels, stop + index, kept),)
    return history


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
    T: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Only the program with the first turn touches the state, so if there are others, T is at least TAPS - 1."""
    columns, channels = tl.program_id(1) * N + tl.arange(0, N), filters.channels
    row, count, source, target = segment_at(segments, first, stop)
    turn = 0 if T == 1 else turn_at(row, T)
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(filters.weight + tap * channels + columns, columns < channels, 0.0),)
    bias = 0.0 if filters.bias is None else tl.load(filters.bias + columns, columns < channels, 0.0)
    if T == 1:
        wait_for_inputs()
    for index in range(first, stop):
        own = x + row.to(tl.int64) * stride
        kept = _history(own, stride, columns, filters, source, count, TAPS)
        for start in range(turn * T, count, tl.num_programs(0) * T):
            # Each input is loaded once, and all before the first store, so that the loads are in flight together.
            inputs = _history(own, stride, columns, filters, source, start, TAPS)
            for step in tl.static_range(T):
                inputs += (_input(own, stride, columns, channels, start + step, count),)
            for step in tl.static_range(T):
                total = bias
                for tap in tl.static_range(TAPS):
                    total += inputs[step + tap].to(tl.float32) * weights[tap]
                places = out + (row + start + step).to(tl.int64) * channels + columns
                put(
                    places, activate(total, FUNCTION, parameters), columns < tl.where(start + step < count, channels, 0)
                )
        tl.debug_barrier()  # the target may be the source, and the next segment may read it
        for tap in tl.static_range(TAPS - 1):
            state = filters.states + (target.to(tl.int64) * (TAPS - 1) + tap) * channels
            tl.store(state + columns, kept[tap], columns < tl.where(turn == 0, channels, 0))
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
    T: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """T tokens at a time, and if those are several, `sequences` is a Batch's `prompts`.

    The grid counts turns, N channels, and sequences.
    """
    if T == 1:
        first, stop = segments_of(sequences, tl.program_id(2))
        _sequence(x, out, filters, segments, first, stop, stride, parameters, FUNCTION, TAPS, T, N)
    else:
        wait_for_inputs()
        for prompt in range(tl.program_id(2), tl.load(sequences), tl.num_programs(2)):
            first, stop = segments_of(sequences + 1, prompt)
            _sequence(x, out, filters, segments, first, stop, stride, parameters, FUNCTION, TAPS, T, N)
