"""Choosing tokens, as the engine's sampler does. A program takes N of one row's scores, and `picks` is a `Picks`."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def _load_scores(scores: tl.tensor, width: tl.tensor, N: tl.constexpr) -> tl.tuple:
    own = tl.program_id(1) * N + tl.arange(0, N)
    return own, tl.load(scores + tl.program_id(0).to(tl.int64) * width + own, own < width, -float("inf")).to(tl.float32)


@triton.jit
def _load_allowed(scores: tl.tensor, bars: tl.tensor, width: tl.tensor, N: tl.constexpr) -> tl.tuple:
    own, values = _load_scores(scores, width, N)
    return own, tl.where(tl.load(bars + own, own < width, 0) == 0, values, -float("inf"))


@triton.jit
def _in_order(scores: tl.tensor) -> tl.tensor:
    """Integers that compare as the scores do."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(ids: tl.tensor, low_key: tl.tensor, high_key: tl.tensor) -> tl.tensor:
    bits = _scramble(ids.to(tl.uint32) ^ low_key.to(tl.uint32, bitcast=True))
    bits = _scramble(bits ^ high_key.to(tl.uint32, bitcast=True))
    # The winners' uniform values lie near 1, where float32 is coarse. Their distance from 1 is not.
    uniform, rest = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest * (1 / 5 + rest / 6)))))
    return -tl.log(tl.where(rest < 1 / 16, series, -tl.log(uniform)))


@overlapped
@triton.jit
def adjust(
    logits: tl.tensor, out: tl.tensor, picks: tl.tuple, history: tl.tuple, width: tl.tensor, N: tl.constexpr
) -> None:
    """Adds the bias, and applies the penalties."""
    wait_for_inputs()
    row = tl.program_id(0)
    own, scores = _load_scores(logits, width, N)
    slot = tl.load(picks.slot + row).to(tl.int64)
    held = own < tl.where(slot >= 0, width, 0)
    scores += tl.load(history.biases + slot * width + own, held, 0.0)
    marks, repetition = tl.load(history.marks + slot * width + own, held, 0), tl.load(picks.repetition_penalty + row)
    scores = tl.where(marks > 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
    counts = (marks >> 1).to(tl.float32)
    penalties = tl.load(picks.presence_penalty + row) + tl.load(picks.frequency_penalty + row) * counts
    tl.store(out + row.to(tl.int64) * width + own, scores - tl.where(counts > 0, penalties, 0.0), own < width)


@overlapped
@triton.jit(do_not_specialize=["shift"])
def weigh(
    scores: tl.tensor,
    bars: tl.tensor,
    out: tl.tensor,
    picks: tl.tuple,
    floors: tl.tensor,
    peaks: tl.tensor,
    top_k_floors: tl.tensor,
    width: tl.tensor,
    shift: tl.tensor,
    N: tl.constexpr,
) -> None:
    """For each value of the floor's next four bits: the count of scores that reach it, or with `peaks` their mass."""
    wait_for_inputs()
    row, digits = tl.program_id(0), tl.arange(0, 16)
    own, values = _load_allowed(scores, bars, width, N)
    keys, weights = _in_order(values), (own < width).to(tl.float32)
    if peaks is not None:
        weights = tl.exp((values - tl.load(peaks + row)) / tl.maximum(tl.load(picks.temperature + row), 1e-30))
        weights = tl.where(keys >= tl.load(top_k_floors + row), weights, 0.0)
    floor, sums = tl.load(floors + row), tl.zeros((16,), tl.float32)
    for digit in tl.static_range(16):
        sums = tl.where(digits == digit, tl.sum(tl.where(keys >= floor + (digit << shift), weights, 0.0)), sums)
    tl.store(out + (row * tl.num_programs(1) + tl.program_id(1)) * 16 + digits, sums)


@overlapped
@triton.jit(do_not_specialize=["shift"])
def raise_floor(sums: tl.tensor, floors: tl.tensor, needed: tl.tensor, shift: tl.tensor) -> None:
    """By the largest digit that still leaves what is needed."""
    wait_for_inputs()
    row, digits = tl.program_id(0), tl.arange(0, 16)
    digit = tl.max(tl.where(tl.load(sums + row * 16 + digits) >= tl.load(needed + row), digits, 0))
    tl.store(floors + row, tl.load(floors + row) + (digit << shift))


@overlapped
@triton.jit
def offer(
    scores: tl.tensor,
    bars: tl.tensor,
    offers: tl.tensor,
    picks: tl.tuple,
    floors: tl.tensor,
    peaks: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    N: tl.constexpr,
) -> None:
    """The best score with its noise, and its token. An infinite score reports broken logits."""
    wait_for_inputs()
    row = tl.program_id(0)
    own, values = _load_allowed(scores, bars, width, N)
    is_broken = tl.min((values < float("inf")).to(tl.int32)) == 0
    if picks is not None:
        if floors is not None:
            values = tl.where(_in_order(values) >= tl.load(floors + row), values, -float("inf"))
        if peaks is not None:
            values = tl.where(values >= tl.load(peaks + row) - tl.load(picks.reach + row), values, -float("inf"))
        temperature = tl.load(picks.temperature + row)
        if temperature > 0:
            values += temperature * _gumbel(first_id + own, tl.load(picks.low_key + row), tl.load(picks.high_key + row))
    best = tl.max(values)
    place = offers + (row * tiles + first_tile + tl.program_id(1)) * 2
    tl.store(place, tl.where(is_broken, float("inf"), best))
    tl.store(place + 1, (first_id + tl.min(tl.where(values == best, own, width))).to(tl.float32))


@overlapped
@triton.jit
def accept(
    offers: tl.tensor,
    sampled: tl.tensor,
    picks: tl.tuple,
    history: tl.tuple,
    width: tl.tensor,
    first_id: tl.tensor,
    tiles: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """The best offer of all the ranks, and of equals the lowest id. It is -1 if there is no finite one."""
    wait_for_inputs()
    row, each = tl.program_id(0), tl.arange(0, TILES)
    scores = tl.load(offers + (row * tiles + each) * 2, each < tiles, -float("inf"))
    ids, best = tl.load(offers + (row * tiles + each) * 2 + 1, each < tiles, 0.0), tl.max(scores)
    token = tl.min(tl.where(scores == best, ids.to(tl.int32), 0x7FFFFFFF))
    token = tl.where(tl.abs(best) < float("inf"), token, -1)
    tl.store(sampled + row, token)
    if history is not None:
        slot, own = tl.load(picks.slot + row).to(tl.int64), token - first_id
        tl.atomic_add(history.marks + slot * width + own, 2, (slot >= 0) & (own >= 0) & (own < width))
