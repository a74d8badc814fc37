"""Gates and group norms. A group is five numbers: its columns, those that this rank counts, and its whole size."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate
from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@overlapped
@triton.jit
def multiply(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    IS_BY_ROW: tl.constexpr,
    N: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    places, held = token * width + columns, columns < width
    gates = tl.load(gate + (token + 0 * columns if IS_BY_ROW else places), held, 0.0).to(tl.float32)
    put(out + places, tl.load(x + places, held, 0.0).to(tl.float32) * activate(gates, FUNCTION, parameters), held)


@triton.jit
def _squares(row: tl.tensor, group: tl.tensor, N: tl.constexpr) -> tl.tensor:
    sums, stop = tl.zeros((N,), tl.float32), tl.load(group + 3)
    for start in range(tl.load(group + 2), stop, N):
        columns = start + tl.arange(0, N)
        values = tl.load(row + columns, columns < stop, 0.0).to(tl.float32)
        sums += values * values
    return tl.sum(sums)


@overlapped
@triton.jit
def group_squares(x: tl.tensor, groups: tl.tensor, sums: tl.tensor, width: tl.tensor, N: tl.constexpr) -> None:
    wait_for_inputs()
    token, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tl.store(sums + token * tl.num_programs(1) + index, _squares(x + token * width, groups + 5 * index, N))


@overlapped
@triton.jit
def group_norm(
    x: tl.tensor,
    groups: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    N: tl.constexpr,
) -> None:
    """`sums` is None if this rank has whole groups."""
    wait_for_inputs()
    token, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, first = groups + 5 * index, token * width
    total = _squares(x + first, group, N) if sums is None else tl.load(sums + token * tl.num_programs(1) + index)
    inverse, stop = tl.rsqrt(total / tl.load(group + 4) + epsilon), tl.load(group + 1)
    for start in range(tl.load(group), stop, N):
        columns = start + tl.arange(0, N)
        held = columns < stop
        values = tl.load(x + first + columns, held, 0.0).to(tl.float32)
        put(out + first + columns, values * inverse * tl.load(weight + columns, held, 0.0), held)
