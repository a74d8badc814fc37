"""Products with weights of any format. A `weight` is a `Weight`, and its KIND is "dense" or a QuantFormat's."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate, gated
from shardwise.backends.cuda.kernels.blocks import load_blocks
from shardwise.backends.cuda.kernels.numerics import dot, narrow, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def _load_tile(
    weight: tl.tuple,
    shift: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, K]."""
    if KIND == "dense":
        columns = start + tl.arange(0, K)[None, :]
        return tl.load(weight.items + shift[0] + rows[:, None] * depth + columns, columns < depth, 0.0).to(DTYPE)
    else:
        levels, scales = load_blocks(weight, shift, rows, start, depth, KIND, K)
        return narrow(levels * scales[:, :, None], DTYPE).reshape(rows.shape[0], K)


@triton.jit
def _inputs_at(weight: tl.tuple, shift: tl.tuple, places: tl.tensor, depth: tl.tensor, inputs: tl.tensor) -> tl.tuple:
    """The input at each place of a row, and whether there is one."""
    if weight.order is None:
        return places, places < inputs
    else:
        columns = tl.load(weight.order + shift[3] + places, places < depth, -1)
        return columns, columns >= 0


@triton.jit
def _product(
    x: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], where `x` points at each token's inputs."""
    N: tl.constexpr = rows.shape[0]
    M: tl.constexpr = x.shape[0]
    if weight.experts is None:
        shift, depth = (0, 0, 0, 0), weight.depth
    else:
        entry = weight.experts + expert * 5
        shift = (tl.load(entry) * 16, tl.load(entry + 1) * 16, tl.load(entry + 2) * 16, tl.load(entry + 3) * 16)
        depth = weight.depth if KIND == "dense" else tl.load(entry + 4).to(tl.int32) * 32
    # One token needs no tensor cores. Each thread sums its own inputs, and they meet after the loop.
    total = tl.zeros((N, M if M > 1 else K if KIND == "dense" else K // 32), tl.float32)
    for start in range(0, depth, K):
        if M > 1:
            columns, held = _inputs_at(weight, shift, start + tl.arange(0, K), depth, inputs)
            tile = _load_tile(weight, shift, rows, start, depth, KIND, K, x.dtype.element_ty)
            total = dot(tile, tl.load(x[None, :] + columns[:, None], held[:, None], 0.0), total)
        elif KIND == "dense":
            places = start + tl.arange(0, K)[None, :]
            tile = _load_tile(weight, shift, rows, start, depth, KIND, K, tl.float32)
            total += tile * tl.load(x[:, None] + places, places < inputs, 0.0).to(tl.float32)
        else:
            places = start + tl.arange(0, K // 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
            columns, held = _inputs_at(weight, shift, places, depth, inputs)
            values = tl.load(x[:, None] + columns, held, 0.0).to(tl.float32)
            levels, scales = load_blocks(weight, shift, rows, start, depth, KIND, K)
            total += tl.sum(levels * values[None, :, :], 2) * scales
    result = total if M > 1 else tl.sum(total, 1)[:, None]
    if weight.bias is not None:
        result += tl.load(weight.bias + expert * outputs + rows)[:, None]
    return result


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def linear(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    gate: tl.tuple,
    routes: tl.tuple,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    KIND: tl.constexpr,
    GATE_KIND: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """M tokens by N outputs. With `routes`, out has a row for each choice of an expert that a token made."""
    wait_for_inputs()
    chosen, expert, count = tl.program_id(1) * M + tl.arange(0, M), tl.program_id(2), tokens
    if routes is not None:
        if M == 1:
            expert, count = tl.load(routes.choices + tl.program_id(1)), tl.num_programs(1)
        else:
            count = tl.load(routes.counts + expert)
        if tl.load(weight.experts + expert * 5 + 4) < 0:  # it has another format, and another launch
            count = 0
    if tl.program_id(1) * M < count:
        wanted = chosen < count
        chosen = tl.minimum(chosen, count - 1)
        if routes is not None and M > 1:
            chosen = tl.load(routes.lists + expert * tokens + chosen)
        own = tl.program_id(0) * N + tl.arange(0, N)
        rows = tl.minimum(own, outputs - 1).to(tl.int64)
        starts = x + (chosen // OUTPUTS_PER_ROW).to(tl.int64) * inputs
        result = _product(starts, weight, expert, rows, inputs, outputs, KIND, K)
        if GATE_KIND is None:
            result = activate(result, FUNCTION, parameters)
        else:
            gates = _product(starts, gate, expert, rows, inputs, outputs, GATE_KIND, K)
            result = gated(result, gates, FUNCTION, parameters)
        places = out + chosen[None, :].to(tl.int64) * outputs + own[:, None]
        put(places, result, wanted[None, :] & (own < outputs)[:, None])


@overlapped
@triton.jit
def epilogue(
    products: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    gate_bias: tl.tensor,
    outputs: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """What `linear` does after its products, in place, for those of cuBLAS."""
    wait_for_inputs()
    own = tl.program_id(1) * N + tl.arange(0, N)
    places, held = tl.program_id(0).to(tl.int64) * outputs + own, own < outputs
    result = tl.load(products + places, held, 0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + own, held, 0.0)
    if gates is None:
        result = activate(result, FUNCTION, parameters)
    else:
        gate = tl.load(gates + places, held, 0.0).to(tl.float32)
        if gate_bias is not None:
            gate += tl.load(gate_bias + own, held, 0.0)
        result = gated(result, gate, FUNCTION, parameters)
    put(products + places, result, held)


@overlapped
@triton.jit(do_not_specialize=["first"])
def look_up(
    ids: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    scale: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Rows `ids - first`, or zeros for those not held. Without ids, the rows from `first` on."""
    wait_for_inputs()
    token, start = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * K
    if ids is None:
        row = token + first
    else:
        given = tl.load(ids + token)
        row = tl.where(given < 0, tl.load(sampled - 1 - given, given < 0, 0), given) - first
    is_held = (row >= 0) & (row < count)
    rows = tl.where(is_held, row, 0).to(tl.int64)
    tile = _load_tile(weight, (0, 0, 0, 0), rows, start, weight.depth, KIND, K, tl.float32)
    columns, held = _inputs_at(weight, (0, 0, 0, 0), start + tl.arange(0, K)[None, :], weight.depth, inputs)
    put(out + token[:, None].to(tl.int64) * inputs + columns, tl.where(is_held[:, None], tile * scale, 0.0), held)
