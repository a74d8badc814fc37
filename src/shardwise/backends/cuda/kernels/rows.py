"""Norms, which work on one token's row."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def spread(x: tl.tensor, held: tl.tensor, width: tl.tensor, epsilon: tl.tensor, CENTERED: tl.constexpr) -> tl.tuple:
    """The mean and the inverse deviation of each row of `x`, which is zero where not `held`."""
    mean = tl.sum(x, 1, keep_dims=True) / width if CENTERED else 0.0
    x = tl.where(held, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + epsilon)


@triton.jit
def scale_and_shift(x: tl.tensor, norm: tl.tuple, columns: tl.tensor, held: tl.tensor) -> tl.tensor:
    if norm.weight is not None:
        x *= tl.load(norm.weight + columns, held, 0.0)
    if norm.bias is not None:
        x += tl.load(norm.bias + columns, held, 0.0)
    return x


@overlapped
@triton.jit
def add_norm(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    norm: tl.tuple,
    width: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Norms `a`, or else `a + b`, which it also keeps in `total`."""
    wait_for_inputs()
    columns = tl.arange(0, WIDTH)[None, :]
    places, held = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(a + places, held, 0.0).to(tl.float32)
    if b is not None:
        x += tl.load(b + places, held, 0.0).to(tl.float32)
        tl.store(total + places, x, held)
    mean, inverse = spread(x, held, width, norm.epsilon, CENTERED)
    put(out + places, scale_and_shift((x - mean) * inverse, norm, columns, held), held)
