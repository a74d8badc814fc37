"""One token's products with a `Weight`. Each thread sums its own inputs, with no tensor cores, and they meet last."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.activations import activate, gated
from shardwise.backends.cuda.kernels.blocks import (
    by_byte,
    fetch_codes,
    fetch_scales,
    has_mins,
    load_input_scales,
    scales_and_mins,
    side_by_side,
    split_in_four,
    tiny_level,
    unpack,
    zero_points,
)
from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs
from shardwise.backends.cuda.kernels.packed import dot_bytes, permute_bytes
from shardwise.backends.cuda.kernels.weights import biased, inputs_at, locate, row_starts, total_of

_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits


@triton.jit
def _load_inputs(
    x: tl.tensor,
    weight: tl.tuple,
    shift: tl.tuple,
    first: tl.tensor,
    depth: tl.tensor,
    inputs: tl.tensor,
    HALF: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """[B, 16], for one half of each block."""
    places = (first + tl.arange(0, B)[:, None]) * 32 + HALF * 16 + tl.arange(0, 8)[None, :]
    columns, held = inputs_at(weight, shift, places, depth, inputs)
    next_columns, next_held = inputs_at(weight, shift, places + 8, depth, inputs)
    values = side_by_side(tl.load(x + columns, held, 0.0), tl.load(x + next_columns, next_held, 0.0)).to(tl.float32)
    if weight.input_scales is not None:
        values *= load_input_scales(weight, shift, first, depth // 32, HALF, B)
    return values


@triton.jit
def _by_word(words: tl.tensor) -> tl.tuple:
    return split_in_four(words.reshape(words.shape[0], words.shape[1], 2, 2))


@triton.jit
def _in_integers(words: tl.tensor, zeros: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Inputs are rounded to 2**-15 of the length of their 16, which is finer than 16-bit floats are."""
    step = tl.sqrt(tl.sum(values * values, 1)) * (1 / 32760)
    rounded = by_byte((values * (1 / tl.maximum(step, 1e-30))[:, None] + _ROUNDER).to(tl.int32, bitcast=True))
    firsts, seconds = (
        _by_word(permute_bytes(rounded[0], rounded[1], 0x5410)),
        _by_word(permute_bytes(rounded[2], rounded[3], 0x5410)),
    )
    sums, each = tl.zeros(firsts[0].shape, tl.int32), _by_word(words)
    for index in tl.static_range(4):
        sums = dot_bytes(firsts[index], seconds[index], 0x01010101, sums)
    products = -zeros * sums
    for index in tl.static_range(4):
        products = dot_bytes(firsts[index], seconds[index], each[index], products)
    return products.to(tl.float32) * step[None, :], sums.to(tl.float32) * step[None, :]


@triton.jit
def _in_floats(words: tl.tensor, zeros: tl.tensor, values: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """[rows, B] products of levels and inputs, and [1, B] sums of the inputs."""
    UNIT: tl.constexpr = 2.0**-50 if KIND == "fp8" else 2.0**-63
    products, larger = tl.zeros(words.shape, tl.float32), by_byte(values * 2.0**70)
    for byte in tl.static_range(4):
        level = tiny_level(words, byte, KIND)
        if KIND != "fp8":
            level -= (zeros << 16).to(tl.float32, bitcast=True)[:, :, None]
        products += level * larger[byte]
    return tl.sum(products, 2) * (1 / UNIT), tl.sum(values, 1)[None, :]


@triton.jit
def _product(
    x: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """The first weights are on their way while the kernel before this one ends."""
    shift, depth = locate(weight, expert, KIND)
    starts = row_starts(weight, shift, rows, depth, KIND)
    total = tl.zeros((rows.shape[0], K if KIND == "dense" else K // 32), tl.float32)
    for start in range(0, depth, K):
        if KIND == "dense":
            places = start + tl.arange(0, K)[None, :]
            tile = tl.load(starts + places, places < depth, 0.0)
            wait_for_inputs()
            total += tile.to(tl.float32) * tl.load(x + places, places < inputs, 0.0).to(tl.float32)
        else:
            planes = fetch_codes(starts, start // 32, depth // 32, KIND, K // 32)
            fetched = fetch_scales(weight, shift, rows, start // 32, depth // 32, K // 32)
            wait_for_inputs()
            for half in tl.static_range(2):
                words, zeros = unpack(planes, KIND, half), zero_points(weight, fetched, KIND)
                values = _load_inputs(x, weight, shift, start // 32, depth, inputs, half, K // 32)
                if KIND == "fp8" or x.dtype.element_ty == tl.float32:
                    products, sums = _in_floats(words, zeros, values, KIND)
                else:
                    products, sums = _in_integers(words, zeros, values)
                scales, mins = scales_and_mins(weight, shift, rows, fetched, KIND, half)
                total += products * scales
                if has_mins(KIND):
                    total -= sums * mins
    return tl.sum(total, 1)


@overlapped
@triton.jit
def matrix_vector(
    x: tl.tensor,
    out: tl.tensor,
    weights: tl.tuple,
    gate: tl.tuple,
    choices: tl.tensor,
    inputs: tl.tensor,
    sizes: tl.tuple,
    parameters: tl.tuple,
    FUNCTION: tl.constexpr,
    KINDS: tl.constexpr,
    GATE_KIND: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """N outputs of one of the weights, whose results lie side by side. With `choices`, for one choice of an expert."""
    chosen, expert, first = tl.program_id(1), 0, tl.program_id(0) * N
    if choices is not None:
        wait_for_inputs()
        expert = tl.load(choices + chosen).to(tl.int32)
        if tl.load(weights[0].experts + expert * 5 + 4) < 0:  # it has another format, and another launch
            first = -1
    x += (chosen // OUTPUTS_PER_ROW).to(tl.int64) * inputs
    out += chosen.to(tl.int64) * total_of(sizes)
    for index in tl.static_range(len(KINDS)):
        if (first >= 0) & (first < sizes[index]):
            own = first + tl.arange(0, N)
            rows = tl.minimum(own, sizes[index] - 1)
            result = _product(x, weights[index], expert, rows, inputs, tl.constexpr(KINDS[index]), K)
            wait_for_inputs()  # in case there were no inputs
            result = biased(result, weights[index].bias, expert * sizes[index] + rows)
            if GATE_KIND is None:
                result = activate(result, FUNCTION, parameters)
            else:
                gates = _product(x, gate, expert, rows, inputs, GATE_KIND, K)
                result = gated(result, biased(gates, gate.bias, expert * sizes[index] + rows), FUNCTION, parameters)
            put(out + own, result, own < sizes[index])
        first -= (sizes[index] + N - 1) // N * N
        out += sizes[index]
