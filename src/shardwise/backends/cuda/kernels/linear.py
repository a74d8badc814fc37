"""Products with weights of any format. A `weight` is a `Weight`, and its KIND is "dense" or a QuantFormat's."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate, gated
from shardwise.backends.cuda.kernels.blocks import fetch_scales
from shardwise.backends.cuda.kernels.numerics import dot, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.weights import biased, inputs_at, load_weights, locate, total_of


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
    N: tl.constexpr = rows.shape[0]
    shift, depth = locate(weight, expert, KIND)
    total, places = tl.zeros((N, x.shape[0]), tl.float32), tl.arange(0, K)
    # Four threads hold a row's four blocks. The tensor cores take two inputs from each thread in turn, and two rows 8
    # apart. With rows and inputs in that order, the weights need not move between threads.
    IN_PLACE: tl.constexpr = KIND != "dense" and K == 128
    if IN_PLACE:
        rows = rows.reshape(N // 64, 4, 2, 8).permute(0, 2, 1, 3).reshape(N)
        places = places // 2 % 4 * 32 + places // 8 * 2 + places % 2
    share = tl.cdiv(depth, K * tl.num_programs(2))
    first = tl.program_id(2) * share
    ahead = _scales_from(weight, shift, rows, first * K, depth, K)  # Triton does not pipeline such narrow loads
    for step in range(first, tl.minimum(first + share, tl.cdiv(depth, K))):
        fetched, ahead = ahead, _scales_from(weight, shift, rows, (step + 1) * K, depth, K)
        columns, held = inputs_at(weight, shift, step * K + places, depth, inputs)
        tile = load_weights(weight, shift, rows, step * K, depth, fetched, KIND, K, x.dtype.element_ty)
        if IN_PLACE:
            tile = tile.reshape(N // 64, 2, 4, 8, 4, 16, 2).permute(0, 2, 1, 3, 5, 4, 6).reshape(N, K)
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
    weights: tl.tuple,
    gate: tl.tuple,
    routes: tl.tuple,
    experts: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    sizes: tl.tuple,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    KINDS: tl.constexpr,
    GATE_KIND: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """M tokens by N outputs of one of the weights, whose results lie side by side.

    With `routes`, out has a row for each choice of an expert that a token made. The grid's last axis counts parts of
    the inputs, each with results of its own for `epilogue` to add.
    """
    expert, first, count, first_row = 0, tl.program_id(1) * M, tokens, tl.program_id(0) * N
    wait_for_inputs()
    if routes is not None:
        expert, first, count = _expert_of(tl.program_id(1), routes.counts, experts, M, E)
        if tl.load(weights[0].experts + expert * 5 + 4) < 0:  # it has another format, and another launch
            count = 0
    if first < count:
        chosen = first + tl.arange(0, M)
        wanted = chosen < count
        chosen = tl.minimum(chosen, count - 1)
        if routes is not None:
            chosen = tl.load(routes.lists + expert * tokens + chosen)
        starts = x + (chosen // OUTPUTS_PER_ROW).to(tl.int64) * inputs
        offsets = (tl.program_id(2) * tokens + chosen[None, :]).to(tl.int64) * total_of(sizes)
        for index in tl.static_range(len(KINDS)):
            if (first_row >= 0) & (first_row < sizes[index]):
                own = first_row + tl.arange(0, N)
                rows = tl.minimum(own, sizes[index] - 1)
                result = _tile_product(starts, weights[index], expert, rows, inputs, tl.constexpr(KINDS[index]), K)
                if tl.program_id(2) == 0:
                    result = biased(result, weights[index].bias, expert * sizes[index] + rows[:, None])
                if GATE_KIND is None:
                    result = activate(result, FUNCTION, parameters)
                else:
                    gates = _tile_product(starts, gate, expert, rows, inputs, GATE_KIND, K)
                    gates = biased(gates, gate.bias, expert * sizes[index] + rows[:, None])
                    result = gated(result, gates, FUNCTION, parameters)
                put(out + offsets + own[:, None], result, wanted[None, :] & (own < sizes[index])[:, None])
            first_row -= (sizes[index] + N - 1) // N * N
            out += sizes[index]


@triton.jit
def _sum_of_parts(
    products: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    stride: tl.tensor,
    own: tl.tensor,
    outputs: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(own.shape, tl.float32) if bias is None else tl.load(bias + own, own < outputs, 0.0)
    for part in tl.static_range(PARTS):
        row = (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
        total += tl.load(products + row * stride + own, own < tl.where(part < parts, outputs, 0), 0.0).to(tl.float32)
    return total


@overlapped
@triton.jit(do_not_specialize=["parts"])
def epilogue(
    out: tl.tensor,
    products: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    gate_bias: tl.tensor,
    parts: tl.tensor,
    stride: tl.tensor,
    outputs: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    PARTS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Adds up to PARTS products [parts, tokens, outputs], whose rows lie `stride` apart, and activates the sums."""
    wait_for_inputs()
    own = tl.program_id(1) * N + tl.arange(0, N)
    result = _sum_of_parts(products, bias, parts, stride, own, outputs, PARTS)
    if gates is None:
        result = activate(result, FUNCTION, parameters)
    else:
        result = gated(
            result, _sum_of_parts(gates, gate_bias, parts, stride, own, outputs, PARTS), FUNCTION, parameters
        )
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
