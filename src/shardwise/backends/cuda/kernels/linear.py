"""Products with weights of any format. A `weight` is a `Weight`, and its KIND is "dense" or a QuantFormat's."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate, gated
from shardwise.backends.cuda.kernels.blocks import fetch_scales
from shardwise.backends.cuda.kernels.numerics import dot, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.weights import biased, inputs_at, load_weights, locate


@triton.jit
def _scales_from(
    weight: tl.tuple, shift: tl.tuple, rows: tl.tensor, start: tl.tensor, depth: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    if weight.scales is None:
        return (start,)
    else:
        return fetch_scales(weight, shift, rows, start // 32, depth // 32, K // 32)


@triton.jit
def _tile_product(
    x: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], over this program's part of the inputs. `x` points at each token's inputs."""
    shift, depth = locate(weight, expert, KIND)
    total = tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    share = tl.cdiv(depth, K * tl.num_programs(2))
    first = tl.program_id(2) * share
    ahead = _scales_from(weight, shift, rows, first * K, depth, K)  # Triton does not pipeline such narrow loads
    for step in range(first, tl.minimum(first + share, tl.cdiv(depth, K))):
        fetched, ahead = ahead, _scales_from(weight, shift, rows, (step + 1) * K, depth, K)
        columns, held = inputs_at(weight, shift, step * K + tl.arange(0, K), depth, inputs)
        tile = load_weights(weight, shift, rows, step * K, depth, fetched, KIND, K, x.dtype.element_ty)
        total = dot(tile, tl.load(x[None, :] + columns[:, None], held[:, None], 0.0), total)
    return total


@triton.jit
def _expert_of(tile: tl.tensor, counts: tl.tensor, experts: tl.tensor, M: tl.constexpr, E: tl.constexpr) -> tl.tuple:
    """With the tile's first place in that expert's list, and the list's length, which is 0 past the last tile."""
    each = tl.arange(0, E)
    lengths = tl.load(counts + each, each < experts, 0)
    tiles = tl.cdiv(lengths, M)
    first_tiles = tl.cumsum(tiles, 0) - tiles
    is_own = (first_tiles <= tile) & (tile < first_tiles + tiles)
    first = tl.sum(tl.where(is_own, tile - first_tiles, 0)) * M
    return tl.sum(tl.where(is_own, each, 0)), first, tl.sum(tl.where(is_own, lengths, 0))


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def linear(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    gate: tl.tuple,
    routes: tl.tuple,
    experts: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    KIND: tl.constexpr,
    GATE_KIND: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """M tokens by N outputs. With `routes`, out has a row for each choice of an expert that a token made.

    Without a FUNCTION, it leaves bare products to `epilogue`, for each of the parts of the inputs that the grid's last
    axis counts.
    """
    expert, first, count, first_row = 0, tl.program_id(1) * M, tokens, tl.program_id(0) * N
    wait_for_inputs()
    if routes is not None:
        expert, first, count = _expert_of(tl.program_id(1), routes.counts, experts, M, E)
        if tl.load(weight.experts + expert * 5 + 4) < 0:  # it has another format, and another launch
            count = 0
    if first < count:
        chosen = first + tl.arange(0, M)
        wanted = chosen < count
        chosen = tl.minimum(chosen, count - 1)
        if routes is not None:
            chosen = tl.load(routes.lists + expert * tokens + chosen)
        own = first_row + tl.arange(0, N)
        rows = tl.minimum(own, outputs - 1)
        starts = x + (chosen // OUTPUTS_PER_ROW).to(tl.int64) * inputs
        result = _tile_product(starts, weight, expert, rows, inputs, KIND, K)
        if FUNCTION is not None:
            result = biased(result, weight.bias, expert * outputs + rows[:, None])
            if GATE_KIND is None:
                result = activate(result, FUNCTION, parameters)
            else:
                gates = _tile_product(starts, gate, expert, rows, inputs, GATE_KIND, K)
                gates = biased(gates, gate.bias, expert * outputs + rows[:, None])
                result = gated(result, gates, FUNCTION, parameters)
        places = out + (tl.program_id(2) * tokens + chosen[None, :]).to(tl.int64) * outputs + own[:, None]
        put(places, result, wanted[None, :] & (own < outputs)[:, None])


@triton.jit
def _sum_of_parts(
    products: tl.tensor, bias: tl.tensor, parts: tl.tensor, own: tl.tensor, outputs: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(own.shape, tl.float32) if bias is None else tl.load(bias + own, own < outputs, 0.0)
    for part in tl.static_range(PARTS):
        row = (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
        total += tl.load(products + row * outputs + own, own < tl.where(part < parts, outputs, 0), 0.0).to(tl.float32)
    return total


@overlapped
@triton.jit(do_not_specialize=["parts"])
def epilogue(
    out: tl.tensor,
    products: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    gate_bias: tl.tensor,
    parts: tl.tensor,
    outputs: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    PARTS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """What `linear` does after its products, for bare ones. They are [parts, tokens, outputs], with up to PARTS."""
    wait_for_inputs()
    own = tl.program_id(1) * N + tl.arange(0, N)
    result = _sum_of_parts(products, bias, parts, own, outputs, PARTS)
    if gates is None:
        result = activate(result, FUNCTION, parameters)
    else:
        result = gated(result, _sum_of_parts(gates, gate_bias, parts, own, outputs, PARTS), FUNCTION, parameters)
    put(out + tl.program_id(0).to(tl.int64) * outputs + own, result, own < outputs)


@overlapped
@triton.jit(do_not_specialize=["first", "tokens"])
def look_up(
    ids: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    scale: tl.tensor,
    KIND: tl.constexpr,
    M: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Rows `ids - first`, or zeros for those not held. Without ids, the rows from `first` on."""
    wait_for_inputs()
    token, start = tl.minimum(tl.program_id(0) * M + tl.arange(0, M), tokens - 1), tl.program_id(1) * K
    if ids is None:
        row = token + first
    else:
        given = tl.load(ids + token)
        row = tl.where(given < 0, tl.load(sampled - 1 - given, given < 0, 0), given) - first
    is_held = (row >= 0) & (row < count)
    rows = tl.where(is_held, row, 0)
    fetched = _scales_from(weight, (0, 0, 0, 0), rows, start, weight.depth, K)
    tile = load_weights(weight, (0, 0, 0, 0), rows, start, weight.depth, fetched, KIND, K, tl.float32)
    columns, held = inputs_at(weight, (0, 0, 0, 0), start + tl.arange(0, K)[None, :], weight.depth, inputs)
    put(out + token[:, None].to(tl.int64) * inputs + columns, tl.where(is_held[:, None], tile * scale, 0.0), held)
