"""Products with weights of any format. A `weight` is a `Weight`, and its KIND is "dense" or a QuantFormat's."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate, gated
from shardwise.backends.cuda.kernels.blocks import (
    load_input_scales,
    load_levels,
    load_scales,
    load_weights,
    row_items,
    side_by_side,
    unit_of,
)
from shardwise.backends.cuda.kernels.numerics import dot, put
from shardwise.backends.cuda.kernels.overlap import overlapped, prefetch, wait_for_inputs


@triton.jit
def _locate(weight: tl.tuple, expert: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Where an expert's parts lie, and its depth."""
    if weight.experts is None:
        return (0, 0, 0, 0), weight.depth
    else:
        entry = weight.experts + expert * 5
        shift = (tl.load(entry) * 16, tl.load(entry + 1) * 16, tl.load(entry + 2) * 16, tl.load(entry + 3) * 16)
        return shift, weight.depth if KIND == "dense" else tl.load(entry + 4).to(tl.int32) * 32


@triton.jit
def _prefetch_rows(weight: tl.tuple, expert: tl.tensor, first: tl.tensor, stop: tl.tensor, KIND: tl.constexpr) -> None:
    shift, depth = _locate(weight, expert, KIND)
    first, stop, size = first.to(tl.int64), stop.to(tl.int64), row_items(depth, KIND)
    prefetch(weight.items + shift[0] + first * size, weight.items + shift[0] + stop * size)
    if KIND != "dense":
        prefetch(weight.scales + shift[1] + first * (depth // 32), weight.scales + shift[1] + stop * (depth // 32))


@triton.jit
def _inputs_at(weight: tl.tuple, shift: tl.tuple, places: tl.tensor, depth: tl.tensor, inputs: tl.tensor) -> tl.tuple:
    """The input at each place of a row, and whether there is one."""
    if weight.order is None:
        return places, places < inputs
    else:
        columns = tl.load(weight.order + shift[3] + places, places < depth, -1)
        return columns, columns >= 0


@triton.jit
def _biased(products: tl.tensor, bias: tl.tensor, places: tl.tensor) -> tl.tensor:
    return products if bias is None else products + tl.load(bias + places)


@triton.jit
def _vector_product(
    x: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """Each thread sums its own inputs, and they meet after the loop."""
    shift, depth = _locate(weight, expert, KIND)
    if KIND == "dense":
        total = tl.zeros((rows.shape[0], K), tl.float32)
        for start in range(0, depth, K):
            places = start + tl.arange(0, K)[None, :]
            tile = load_weights(weight, shift, rows, start, depth, KIND, K, tl.float32)
            total += tile * tl.load(x + places, places < inputs, 0.0).to(tl.float32)
        return tl.sum(total, 1)
    else:
        B: tl.constexpr = K // 32
        total = tl.zeros((rows.shape[0], B), tl.float32)
        starts = weight.items + shift[0] + rows[:, None] * row_items(depth, KIND)
        for first in range(0, depth // 32, B):
            levels = load_levels(starts, first, depth // 32, KIND, B)
            zeros, scales, mins = load_scales(weight, shift, rows, first, depth // 32, KIND, B)
            for half in tl.static_range(2):
                places = (first + tl.arange(0, B)[:, None]) * 32 + half * 16 + tl.arange(0, 8)[None, :]
                columns, held = _inputs_at(weight, shift, places, depth, inputs)
                next_columns, next_held = _inputs_at(weight, shift, places + 8, depth, inputs)
                values = side_by_side(tl.load(x + columns, held, 0.0), tl.load(x + next_columns, next_held, 0.0))
                values = values.to(tl.float32) * 2.0**70
                if weight.input_scales is not None:
                    values *= load_input_scales(weight, shift, first, depth // 32, half, B)
                sums = tl.sum(values, 1)[None, :] * 2.0**-70 * unit_of(KIND)
                total += (tl.sum(levels[half] * values[None, :, :], 2) - zeros * sums) * scales[half] - mins[
                    half
                ] * sums
        return tl.sum(total, 1) * (1 / unit_of(KIND))


@overlapped
@triton.jit(do_not_specialize=["early"])
def matrix_vector(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    gate: tl.tuple,
    choices: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    early: tl.tensor,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    KIND: tl.constexpr,
    GATE_KIND: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """N outputs for one token, or with `choices`, for one choice of an expert. The first `early` rows are prefetched."""
    chosen, first, expert, is_held = tl.program_id(1), tl.program_id(0) * N, 0, True
    if choices is not None:
        wait_for_inputs()
        expert = tl.load(choices + chosen).to(tl.int32)
        is_held = tl.load(weight.experts + expert * 5 + 4) >= 0  # or it has another format, and another launch
    if is_held:
        if first < early:
            _prefetch_rows(weight, expert, first, tl.minimum(first + N, outputs), KIND)
            if GATE_KIND is not None:
                _prefetch_rows(gate, expert, first, tl.minimum(first + N, outputs), GATE_KIND)
        if choices is None:
            wait_for_inputs()
        own = first + tl.arange(0, N)
        rows = tl.minimum(own, outputs - 1).to(tl.int64)
        x += (chosen // OUTPUTS_PER_ROW).to(tl.int64) * inputs
        result = _vector_product(x, weight, expert, rows, inputs, KIND, K)
        result = _biased(result, weight.bias, expert * outputs + rows)
        if GATE_KIND is None:
            result = activate(result, FUNCTION, parameters)
        else:
            gates = _vector_product(x, gate, expert, rows, inputs, GATE_KIND, K)
            result = gated(result, _biased(gates, gate.bias, expert * outputs + rows), FUNCTION, parameters)
        put(out + chosen.to(tl.int64) * outputs + own, result, own < outputs)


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
    shift, depth = _locate(weight, expert, KIND)
    total = tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    share = tl.cdiv(depth, K * tl.num_programs(2))
    for step in range(tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, tl.cdiv(depth, K))):
        columns, held = _inputs_at(weight, shift, step * K + tl.arange(0, K), depth, inputs)
        tile = load_weights(weight, shift, rows, step * K, depth, KIND, K, x.dtype.element_ty)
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
@triton.jit(do_not_specialize=["tokens", "early"])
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
    early: tl.tensor,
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
    if routes is None and ((first_row < early) & (first + tl.program_id(2) == 0)):
        _prefetch_rows(weight, 0, first_row, tl.minimum(first_row + N, outputs), KIND)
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
        rows = tl.minimum(own, outputs - 1).to(tl.int64)
        starts = x + (chosen // OUTPUTS_PER_ROW).to(tl.int64) * inputs
        result = _tile_product(starts, weight, expert, rows, inputs, KIND, K)
        if FUNCTION is not None:
            result = _biased(result, weight.bias, expert * outputs + rows[:, None])
            if GATE_KIND is None:
                result = activate(result, FUNCTION, parameters)
            else:
                gates = _tile_product(starts, gate, expert, rows, inputs, GATE_KIND, K)
                gates = _biased(gates, gate.bias, expert * outputs + rows[:, None])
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
    rows = tl.where(is_held, row, 0).to(tl.int64)
    tile = load_weights(weight, (0, 0, 0, 0), rows, start, weight.depth, KIND, K, tl.float32)
    columns, held = _inputs_at(weight, (0, 0, 0, 0), start + tl.arange(0, K)[None, :], weight.depth, inputs)
    put(out + token[:, None].to(tl.int64) * inputs + columns, tl.where(is_held[:, None], tile * scale, 0.0), held)
