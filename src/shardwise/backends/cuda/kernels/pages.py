"""Reading and writing the paged cache. `cache` is a `Pages`."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from shardwise.backends.cuda.kernels.numerics import INTERPRETED, from_fp8, narrow, plus_2_23, put, to_fp8, to_int8
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def _places(
    cache: tl.tuple, vectors: tl.tensor, columns: tl.tensor, DIM: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """A head wider than the cache's PART lies in several of its heads."""
    if PART == DIM:
        return cache.items + vectors * DIM + columns
    else:
        return cache.items + (vectors + columns // PART * 2 * cache.slots) * PART + columns % PART


@triton.jit
def store_vectors(
    cache: tl.tuple,
    vectors: tl.tensor,
    x: tl.tensor,
    wanted: tl.tensor,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    columns = tl.arange(0, x.shape[1])[None, :]
    places, mask = _places(cache, vectors, columns, DIM, PART), wanted & (columns < DIM)
    if KIND == "dense":
        put(places, x, mask)
    else:
        # Adding 0 * x carries a NaN into the scale, which tl.max would drop.
        largest = tl.max(tl.abs(x), 1, keep_dims=True) + tl.sum(x * 0.0, 1, keep_dims=True)
        scales = largest / (127.0 if KIND == "int8" else 448.0)
        tl.store(cache.scales + vectors, scales, wanted)
        x *= tl.where(scales > 1e-30, 1 / scales, 0.0)
        tl.store(places, to_int8(x) if KIND == "int8" else to_fp8(x), mask)


@triton.jit
def read_vectors(
    cache: tl.tuple,
    vectors: tl.tensor,
    held: tl.tensor,
    DTYPE: tl.constexpr,
    KIND: tl.constexpr,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, D)[None, :]
    items = tl.load(_places(cache, vectors[:, None], columns, DIM, PART), held[:, None] & (columns < DIM), 0.0)
    if KIND != "dense":
        if KIND == "int8":
            levels = plus_2_23(items) - 8388736.0
        elif not INTERPRETED and cuda_capability_geq(8, 9):
            levels = items.to(tl.float8e4nv, bitcast=True).to(tl.float32)
        else:
            levels = from_fp8(items)
        return narrow(levels * tl.load(cache.scales + vectors, held, 0.0)[:, None], DTYPE)
    elif items.dtype == DTYPE:
        return items
    else:
        return narrow(items.to(tl.float32), DTYPE)


@overlapped
@triton.jit
def copy_blocks(items: tl.tensor, copies: tl.tensor, blocks: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr) -> None:
    """Within one head's keys, values or scales, in blocks of SIZE. `copies` has a count, sources and targets."""
    wait_for_inputs()
    each, count = tl.arange(0, N), tl.load(copies)
    places = items + tl.program_id(0).to(tl.int64) * blocks * SIZE + each
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        source, target = tl.load(copies + 1 + index).to(tl.int64), tl.load(copies + 1 + count + index).to(tl.int64)
        tl.store(places + target * SIZE, tl.load(places + source * SIZE, each < SIZE), each < SIZE)
