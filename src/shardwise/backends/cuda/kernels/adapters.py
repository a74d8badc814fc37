"""Low-rank terms for tiles of T rows that have the same adapter. `terms` is a `Terms`.

`low` has the rows' products with each term's `a`: [tiles, terms and runs of R of their ranks, splits, T, R].
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import dot, narrow, put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def _tile(tiles: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Its adapter, and its rows among -1s."""
    tile = tiles + tl.program_id(0) * (1 + T)
    return tl.load(tile), tl.load(tile + 1 + tl.arange(0, T)).to(tl.int64)


@triton.jit
def _part(terms: tl.tuple, adapter: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """This program's `a`, that term's rank, and the first of its R ranks."""
    runs = tl.num_programs(1) // terms.most
    term = terms.terms + (adapter * terms.most + tl.program_id(1) // runs) * 5
    return terms.origin + tl.load(term) * 16, tl.load(term + 2), tl.program_id(1) % runs * R


@triton.jit
def _keep(low: tl.tensor, values: tl.tensor, T: tl.constexpr, R: tl.constexpr) -> None:
    program = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    tl.store(low + (program.to(tl.int64) * T + tl.arange(0, T)[:, None]) * R + tl.arange(0, R)[None, :], values)


@overlapped
@triton.jit
def shrink(
    x: tl.tensor, low: tl.tensor, terms: tl.tuple, tiles: tl.tensor, T: tl.constexpr, R: tl.constexpr, K: tl.constexpr
) -> None:
    wait_for_inputs()
    adapter, rows = _tile(tiles, T)
    a, rank, first = _part(terms, adapter, R)
    if first < rank:
        inputs = terms.length
        ranks, total = (first + tl.arange(0, R))[None, :].to(tl.int64), tl.zeros((T, R), tl.float32)
        for step in range(tl.program_id(2), tl.cdiv(inputs, K), tl.num_programs(2)):
            columns = step * K + tl.arange(0, K)
            held = columns < inputs
            values = tl.load(x + rows[:, None] * inputs + columns[None, :], (rows >= 0)[:, None] & held[None, :], 0.0)
            weights = tl.load(a + ranks * inputs + columns[:, None], (ranks < rank) & held[:, None], 0.0)
            total = dot(values, weights, total)
        _keep(low, total, T, R)


@overlapped
@triton.jit
def look_up_low(
    ids: tl.tensor,
    low: tl.tensor,
    terms: tl.tuple,
    tiles: tl.tensor,
    scale: tl.tensor,
    T: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """In place of `shrink`, where each `a` is a table. Ids outside it give zeros."""
    wait_for_inputs()
    adapter, rows = _tile(tiles, T)
    a, rank, first = _part(terms, adapter, R)
    if first < rank:
        own, ranks = tl.load(ids + rows, rows >= 0, -1)[:, None], (first + tl.arange(0, R))[None, :]
        values = tl.load(a + own * rank + ranks, (own >= 0) & (own < terms.length) & (ranks < rank), 0.0)
        _keep(low, values.to(tl.float32) * scale, T, R)


@overlapped
@triton.jit
def expand(
    low: tl.tensor,
    out: tl.tensor,
    terms: tl.tuple,
    tiles: tl.tensor,
    factors: tl.tensor,
    biases: tl.tensor,
    outputs: tl.tensor,
    runs: tl.tensor,
    SPLITS: tl.constexpr,
    GRAIN: tl.constexpr,
    T: tl.constexpr,
    R: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Applies a MatrixChange to N outputs, in place. GRAIN divides every rank."""
    wait_for_inputs()
    adapter, rows = _tile(tiles, T)
    if adapter > 0:
        start = tl.program_id(1) * N
        own, ranks = (start + tl.arange(0, N))[None, :], tl.arange(0, R)
        places, held = out + rows[:, None] * outputs + own, (rows >= 0)[:, None] & (own < outputs)
        total = tl.load(places, held, 0.0).to(tl.float32)
        if factors is not None:
            total *= tl.load(factors + adapter * outputs + own, own < outputs, 0.0)
        if biases is not None:
            total += tl.load(biases + adapter * outputs + own, own < outputs, 0.0)
        for index in range(terms.most):
            term = terms.terms + (adapter * terms.most + index) * 5
            b, rank = terms.origin + tl.load(term + 1) * 16, tl.load(term + 2).to(tl.int32) // GRAIN * GRAIN
            first, count = tl.load(term + 3), tl.load(term + 4)
            is_own = (own >= first) & (own < first + count)
            for run in range(tl.where((first < start + N) & (start < first + count), tl.cdiv(rank, R), 0)):
                part = ((tl.program_id(0) * terms.most + index) * runs + run).to(tl.int64) * SPLITS
                parts = low + (part * T + tl.arange(0, T)[:, None]) * R + ranks[None, :]
                values = tl.zeros((T, R), tl.float32)
                for split in tl.static_range(SPLITS):
                    values += tl.load(parts + split * T * R)
                depths = (run * R + ranks)[:, None]
                weights = tl.load(b + (own - first) * rank + depths, is_own & (depths < rank), 0.0)
                total = dot(narrow(values, weights.dtype), weights, total)
        put(places, total, held)
