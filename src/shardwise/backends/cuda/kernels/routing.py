"""Choosing each token's experts, listing each expert's tokens, and adding up the experts' results."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import put
from shardwise.backends.cuda.kernels.overlap import overlapped, wait_for_inputs


@triton.jit
def _turns(keys: tl.tensor, each: tl.tensor, is_free: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The place of each of the COUNT largest keys among them, and -1 for the others. The lower index wins a tie."""
    turns = tl.full(keys.shape, -1, tl.int32)
    for turn in range(COUNT):
        is_left = is_free & (turns < 0)
        is_best = is_left & (keys == tl.max(tl.where(is_left, keys, -float("inf"))))
        turns = tl.where(is_best & (each == tl.min(tl.where(is_best, each, 2**30))), turn, turns)
    return turns


@triton.jit
def _two_best(keys: tl.tensor) -> tl.tensor:
    """Their sum, in each row."""
    best = tl.max(keys, 1, keep_dims=True)
    below = tl.max(tl.where(keys == best, -float("inf"), keys), 1, keep_dims=True)
    return best + tl.where(tl.sum((keys == best).to(tl.int32), 1, keep_dims=True) > 1, best, below)


@overlapped
@triton.jit
def route(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    correction_bias: tl.tensor,
    expert_scales: tl.tensor,
    experts: tl.tensor,
    groups: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    CHOSEN: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    SCORES: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """A token's best experts and their weights. A NaN is chosen first, so that it shows in the result."""
    wait_for_inputs()
    token, size = tl.program_id(0), experts // groups
    group, member = tl.arange(0, GROUPS)[:, None], tl.arange(0, GROUP_SIZE)[None, :]
    each, held = group * size + member, (group < groups) & (member < size)
    keys = tl.load(logits + token * experts + each, held, -float("inf")).to(tl.float32)
    if SCORES == "sigmoid":  # in float64, so that every GPU rounds to the same value
        scores = (1 / (1 + tl.exp(-keys.to(tl.float64)))).to(tl.float32)
    else:
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    if correction_bias is not None:
        keys = scores + tl.load(correction_bias + each, held, -float("inf"))
    keys = tl.where(keys == keys, keys, float("inf"))
    if GROUPS > 1:
        held &= _turns(_two_best(keys), group, group < groups, CHOSEN_GROUPS) >= 0
    turns = _turns(keys, each, held, CHOSEN)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(turns >= 0, scores, 0.0)) + epsilon
    if expert_scales is not None:
        scores *= tl.load(expert_scales + each, held, 0.0)
    tl.store(choices + token * CHOSEN + turns, each, turns >= 0)
    tl.store(weights + token * CHOSEN + turns, scores * scale, turns >= 0)


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def list_choices(routes: tl.tuple, tokens: tl.tensor, CHOSEN: tl.constexpr, N: tl.constexpr) -> None:
    """The choices that fell on one expert, in order."""
    wait_for_inputs()
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * CHOSEN, N):
        each = start + tl.arange(0, N)
        hits = (tl.load(routes.choices + each, each < tokens * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(routes.lists + expert * tokens + count + tl.cumsum(hits, 0) - 1, each, hits > 0)
        count += tl.sum(hits)
    tl.store(routes.counts + expert, count)


@overlapped
@triton.jit
def mix(
    results: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    is_held: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """`is_held` is 1 or 0 by expert, or None if all are. The others' results were never written."""
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros((N,), tl.float32)
    for turn in tl.static_range(CHOSEN):
        written = width if is_held is None else width * tl.load(is_held + tl.load(choices + token * CHOSEN + turn))
        result = tl.load(results + (token * CHOSEN + turn) * width + columns, columns < written, 0.0)
        total += result.to(tl.float32) * (1.0 if weights is None else tl.load(weights + token * CHOSEN + turn))
    put(out + token * width + columns, total, columns < width)
