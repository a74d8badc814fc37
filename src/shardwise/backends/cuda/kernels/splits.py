"""Splitting long contexts among programs, and merging their results. `splits` is a `Splits`.

A graph's grid is fixed, but the contexts grow. So a launch has one program for each of its `count` tiles and `spare`
more, and every program works out from the positions how those are dealt. Scores are in powers of two.
"""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs

MOST_TILES = tl.constexpr(512)  # in a launch with spare programs
LOWEST = tl.constexpr(-1e30)  # a running maximum starts here, since minus infinity less itself is NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _end_of(splits: tl.tuple, tile: tl.tensor, held: tl.tensor) -> tl.tensor:
    """The position after its last token, or 0 for padding."""
    first, count = tl.load(splits.tiles + 2 * tile, held, 0), tl.load(splits.tiles + 2 * tile + 1, held, 0)
    return tl.where(count > 0, tl.load(splits.positions + first) + count, 0)


@triton.jit
def _units(splits: tl.tuple, end: tl.tensor) -> tl.tensor:
    """About how long a context is."""
    return tl.cdiv(tl.minimum(end, splits.longest), splits.unit)


@triton.jit
def parts_alone(splits: tl.tuple, end: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """For the only tile of a launch."""
    units = tl.maximum(_units(splits, end), 1)
    return tl.cdiv(units, tl.cdiv(units, tl.maximum(spare, 1)))


@triton.jit
def dealt(splits: tl.tuple, count: tl.tensor, spare: tl.tensor, index: tl.tensor, BY_PROGRAM: tl.constexpr) -> tl.tuple:
    """For a program's index, or else a tile's: the tile, its first program, and into how many parts it is split.

    Parts are of about equal length, and take no more programs than there are. A program beyond them gets 0 parts.
    """
    if spare == 0:
        tile, first, parts = index, index, 1
    elif count == 1:
        tile, first, parts = index * 0, 0, parts_alone(splits, _end_of(splits, 0, True), spare)
    else:
        tiles = tl.arange(0, MOST_TILES)
        all_units = _units(splits, _end_of(splits, tiles, tiles < count))
        share = tl.maximum(tl.cdiv(tl.sum(all_units), spare), 1)
        all_parts = tl.where(tiles < count, tl.maximum(tl.cdiv(all_units, share), 1), 0)
        stops = tl.cumsum(all_parts, 0)
        is_own = (stops - all_parts <= index) & (index < stops) if BY_PROGRAM else tiles == index
        packed = tl.sum(tl.where(is_own, tiles + ((stops - all_parts) << 9) + (all_parts << 20), 0))  # one reduction
        tile, first, parts = packed & 511, (packed >> 9) & 2047, packed >> 20
    return tile, first, parts


@triton.jit
def part_of(low: tl.tensor, high: tl.tensor, part: tl.tensor, parts: tl.tensor, N: tl.constexpr) -> tl.tuple:
    share = tl.cdiv(high - low, parts * N) * N
    return low + part * share, tl.minimum(high, low + (part + 1) * share)


@triton.jit
def first_entry(tile: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Of a split tile's partial results. It has at most two for each spare program that it takes."""
    return 2 * (first - tile)


@triton.jit
def store_part(
    splits: tl.tuple,
    entries: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    wanted: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    columns = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(splits.peaks + entries, peak, wanted)
    tl.store(splits.masses + entries, mass, wanted)
    tl.store(splits.mixed + entries[:, None] * DIM + columns, mixed, wanted[:, None] & (columns < DIM))


@triton.jit
def divisor_of(
    peak: tl.tensor, mass: tl.tensor, sinks: tl.tensor, log_masses: tl.tensor, rows: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Stores the log of the sum of exp(score). A token that sees nothing here must get zeros, and not 0 / 0."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks, wanted, 0.0) * LOG2_E - peak)
    if log_masses is not None:
        is_empty = mass == 0
        mass = tl.where(is_empty, 1.0, mass)
        tl.store(log_masses + rows, tl.where(is_empty, -float("inf"), peak / LOG2_E + tl.log(mass)), wanted)
    return mass


@overlapped
@triton.jit(do_not_specialize=["count", "spare"], do_not_specialize_on_alignment=["log_masses"])
def merge(
    splits: tl.tuple,
    count: tl.tensor,
    spare: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """C columns of some of a split tile's heads, over P parts at a time."""
    tile, first, parts = dealt(splits, count, spare, tl.program_id(0), False)
    first_row = tl.load(splits.tiles + 2 * tile).to(tl.int64) * heads
    rows = tl.where(parts > 1, tl.load(splits.tiles + 2 * tile + 1) * heads, 0)
    columns = tl.program_id(2) * C + tl.arange(0, C)
    wait_for_inputs()
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        peak, mass, mixed = tl.full((), LOWEST, tl.float32), 0.0, tl.zeros((C,), tl.float32)
        for start in range(0, parts, P):
            part = start + tl.arange(0, P)
            entries, held = (first_entry(tile, first) + part) * (splits.tile_tokens * heads) + row, part < parts
            peaks, masses = tl.load(splits.peaks + entries, held, LOWEST), tl.load(splits.masses + entries, held, 0.0)
            each = tl.load(splits.mixed + entries[:, None] * DIM + columns, held[:, None] & (columns < DIM), 0.0)
            new_peak = tl.maximum(peak, tl.max(peaks))
            weights, fading = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * fading + tl.sum(masses * weights)
            mixed = mixed * fading + tl.sum(each * weights[:, None], 0)
        mass = divisor_of(peak, mass, None if sinks is None else sinks + row % heads, log_masses, first_row + row, True)
        put(out + (first_row + row) * DIM + columns, mixed / mass, columns < DIM)
