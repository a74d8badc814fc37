"""Tiles of a `Weight`'s values, in any format. Its KIND is "dense" or a QuantFormat's."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from shardwise.backends.cuda.kernels.blocks import (
    by_byte,
    fetch_codes,
    has_mins,
    load_input_scales,
    row_items,
    scales_and_mins,
    tiny_level,
    unpack,
    zero_points,
)
from shardwise.backends.cuda.kernels.numerics import INTERPRETED, narrow
from shardwise.backends.cuda.kernels.packed import fma_pairs, halves, pair, permute_bytes


@triton.jit
def locate(weight: tl.tuple, expert: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Where an expert's parts lie, and its depth."""
    if weight.experts is None:
        return (0, 0, 0, 0), weight.depth
    else:
        entry = weight.experts + expert * 5
        shift = (tl.load(entry) * 16, tl.load(entry + 1) * 16, tl.load(entry + 2) * 16, tl.load(entry + 3) * 16)
        return shift, weight.depth if KIND == "dense" else tl.load(entry + 4).to(tl.int32) * 32


@triton.jit
def inputs_at(weight: tl.tuple, shift: tl.tuple, places: tl.tensor, depth: tl.tensor, inputs: tl.tensor) -> tl.tuple:
    """The input at each place of a row, and whether there is one."""
    if weight.order is None:
        return places, places < inputs
    else:
        columns = tl.load(weight.order + shift[3] + places, places < depth, -1)
        return columns, columns >= 0


@triton.jit
def row_starts(weight: tl.tuple, shift: tl.tuple, rows: tl.tensor, depth: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return weight.items + shift[0] + rows[:, None].to(tl.int64) * row_items(depth, KIND)


@triton.jit
def total_of(sizes: tl.tuple) -> tl.tensor:
    total = 0
    for index in tl.static_range(len(sizes)):
        total += sizes[index]
    return total


@triton.jit
def biased(products: tl.tensor, bias: tl.tensor, places: tl.tensor) -> tl.tensor:
    return products if bias is None else products + tl.load(bias + places)


@triton.jit
def _in_pairs(
    words: tl.tensor, zeros: tl.tensor, scales: tl.tensor, factors: tl.tuple, DTYPE: tl.constexpr
) -> tl.tuple:
    """As `_one_by_one`, in half of the instructions. A byte alone in 16 bits is a subnormal float."""
    UP: tl.constexpr = 2.0**127 if tl.bfloat16 == DTYPE else 2.0**15
    UNIT: tl.constexpr = 2.0**-6 if tl.bfloat16 == DTYPE else 2.0**-9
    up, offsets, scales = tl.full((), UP, tl.float32), zeros.to(tl.float32) * -UNIT, scales * (1 / UNIT)
    up, offsets, scales = pair(up, up, DTYPE), pair(offsets, offsets, DTYPE), pair(scales, scales, DTYPE)
    values: tl.tuple = ()
    nothing = tl.zeros((), tl.int32)
    for index in tl.static_range(2):
        levels = fma_pairs(permute_bytes(words, 0, 0x4140 + 0x202 * index), up, offsets, DTYPE)
        pairs = fma_pairs(levels, scales, nothing, DTYPE)
        if len(factors) > 0:
            pairs = fma_pairs(pairs, pair(factors[2 * index], factors[2 * index + 1], DTYPE), nothing, DTYPE)
        values += halves(pairs, DTYPE)
    return values


@triton.jit
def _one_by_one(
    words: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    mins: tl.tensor,
    factors: tl.tuple,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """The weights of each of the words' four bytes."""
    UNIT: tl.constexpr = 1.0 if KIND == "fp8" else 2.0**-13
    values: tl.tuple = ()
    for byte in tl.static_range(4):
        value = (tiny_level(words, byte, KIND) * 2.0**120 - zeros.to(tl.float32) * UNIT) * (scales * (1 / UNIT)) - mins
        values += (narrow(value * factors[byte] if len(factors) > 0 else value, DTYPE),)
    return values


@triton.jit
def load_weights(
    weight: tl.tuple,
    shift: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    fetched: tl.tuple,
    KIND: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, K], from place `start` on. `fetched` is what `fetch_scales` gives for them."""
    starts = row_starts(weight, shift, rows, depth, KIND)
    if KIND == "dense":
        places = start + tl.arange(0, K)[None, :]
        return tl.load(starts + places, places < depth, 0.0).to(DTYPE)
    else:
        both: tl.tuple = ()
        HAS_PAIRS: tl.constexpr = tl.float32 != DTYPE and (INTERPRETED or cuda_capability_geq(8))
        planes = fetch_codes(starts, start // 32, depth // 32, KIND, K // 32)
        zeros = zero_points(weight, fetched, KIND)[:, :, None]
        for half in tl.static_range(2):
            words, factors = unpack(planes, KIND, half), ()
            scales, mins = scales_and_mins(weight, shift, rows, fetched, KIND, half)
            if weight.input_scales is not None:
                factors = by_byte(load_input_scales(weight, shift, start // 32, depth // 32, half, K // 32))
            if HAS_PAIRS and KIND != "fp8" and not has_mins(KIND):
                values = _in_pairs(words, zeros, scales[:, :, None], factors, DTYPE)
            else:
                values = _one_by_one(words, zeros, scales[:, :, None], mins[:, :, None], factors, KIND, DTYPE)
            both += (tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3])),)
        return tl.join(both[0], both[1]).permute(0, 1, 5, 2, 3, 4).reshape(rows.shape[0], K)
