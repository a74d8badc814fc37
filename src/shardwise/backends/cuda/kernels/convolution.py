"""A causal depthwise convolution."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate
from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def _inputs(
    x: tl.tensor,
    stride: tl.tensor,
    newest: tl.tensor,
    channels: tl.tensor,
    tokens: tl.tensor,
    held: tl.tensor,
    oldest: tl.tensor,
) -> tl.tensor:
    """Those of the tokens before the segment's first lie in the state, which ends at `newest`."""
    own = tl.load(x + tokens.to(tl.int64) * stride, held & (tokens >= 0), 0.0).to(tl.float32)
    return own + tl.load(newest + tokens * channels, held & (tokens < 0) & (tokens >= oldest), 0.0)


@overlapped
@triton.jit
def convolve(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    segments: tl.tensor,
    stride: tl.tensor,
    channels: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    TAPS: tl.constexpr,
    HISTORY: tl.constexpr,
    T: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """One sequence's N channels, T tokens at a time. HISTORY is TAPS - 1, rounded up to a power of two."""
    wait_for_inputs()
    columns = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    held, first = columns < channels, tl.load(sequences + 2 * tl.program_id(0))
    for index in range(first, first + tl.load(sequences + 2 * tl.program_id(0) + 1)):
        row, count = tl.load(segments + 4 * index).to(tl.int64), tl.load(segments + 4 * index + 1)
        source, target = tl.load(segments + 4 * index + 2).to(tl.int64), tl.load(segments + 4 * index + 3).to(tl.int64)
        own, newest = x + row * stride + columns, states + (source + 1) * (TAPS - 1) * channels + columns
        oldest = -TAPS * tl.minimum(source + 1, 1)  # with no source, there are no earlier tokens
        for start in range(0, count, T):
            tokens = (start + tl.arange(0, T))[:, None]
            is_real, total = held & (tokens < count), tl.zeros((T, N), tl.float32)
            for tap in tl.static_range(TAPS):
                inputs = _inputs(own, stride, newest, channels, tokens + (tap + 1 - TAPS), is_real, oldest)
                total += inputs * tl.load(weight + tap * channels + columns, held, 0.0)
            if bias is not None:
                total += tl.load(bias + columns, held, 0.0)
            put(out + (row + tokens) * channels + columns, activate(total, FUNCTION, parameters), is_real)
        if TAPS > 1:
            rows = tl.arange(0, HISTORY)[:, None]
            is_kept = held & (rows < TAPS - 1)
            kept = _inputs(own, stride, newest, channels, rows + (count + 1 - TAPS), is_kept, oldest)
            tl.debug_barrier()  # the target may be the source, and the next segment may read it
            tl.store(states + (target * (TAPS - 1) + rows) * channels + columns, kept, is_kept)
            tl.debug_barrier()
