"""Kernels that work on one token's row: norms, and choosing and mixing experts."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import put


@triton.jit
def spread(x: tl.tensor, held: tl.tensor, width: tl.tensor, epsilon: tl.tensor, CENTERED: tl.constexpr) -> tl.tuple:
    """The mean and the inverse deviation of each row of `x`, which is zero where not `held`."""
    mean = tl.sum(x, 1, keep_dims=True) / width if CENTERED else 0.0
    x = tl.where(held, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + epsilon)


@triton.jit
def scale_and_shift(x: tl.tensor, norm: tl.tuple, columns: tl.tensor, held: tl.tensor) -> tl.tensor:
    if norm.weight is not None:
        x *= tl.load(norm.weight + columns, held, 0.0)
    if norm.bias is not None:
        x += tl.load(norm.bias + columns, held, 0.0)
    return x


@triton.jit
def add_norm(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    norm: tl.tuple,
    width: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Norms `a`, or else `a + b`, which it also keeps in `total`."""
    columns = tl.arange(0, WIDTH)[None, :]
    places, held = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(a + places, held, 0.0).to(tl.float32)
    if b is not None:
        x += tl.load(b + places, held, 0.0).to(tl.float32)
        tl.store(total + places, x, held)
    mean, inverse = spread(x, held, width, norm.epsilon, CENTERED)
    put(out + places, scale_and_shift((x - mean) * inverse, norm, columns, held), held)


@triton.jit
def route(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """A token's best experts and their weights. With a NaN the choices are still valid, and the weights NaN."""
    token, each = tl.program_id(0), tl.arange(0, EXPERTS)
    scores = tl.load(logits + token * experts + each, each < experts, -float("inf")).to(tl.float32)
    masses = tl.exp(scores - tl.max(scores))
    scores = tl.where(scores == scores, scores, 0.0)
    turns = tl.full((EXPERTS,), -1, tl.int32)
    for turn in range(CHOSEN):
        is_free = (turns < 0) & (each < experts)
        best = tl.max(tl.where(is_free, scores, -float("inf")))
        turns = tl.where(each == tl.min(tl.where(is_free & (scores == best), each, EXPERTS)), turn, turns)
    total = tl.sum(masses * (turns >= 0).to(tl.float32) if RENORMALIZE else masses)
    tl.store(choices + token * CHOSEN + turns, each, turns >= 0)
    tl.store(weights + token * CHOSEN + turns, masses / total, turns >= 0)


@triton.jit(do_not_specialize=["tokens"])
def list_choices(routes: tl.tuple, tokens: tl.tensor, CHOSEN: tl.constexpr, N: tl.constexpr) -> None:
    """The choices that fell on one expert, in order."""
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * CHOSEN, N):
        each = start + tl.arange(0, N)
        hits = (tl.load(routes.choices + each, each < tokens * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(routes.lists + expert * tokens + count + tl.cumsum(hits, 0) - 1, each, hits > 0)
        count += tl.sum(hits)
    tl.store(routes.counts + expert, count)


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
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros((N,), tl.float32)
    for turn in range(CHOSEN):
        written = width if is_held is None else width * tl.load(is_held + tl.load(choices + token * CHOSEN + turn))
        result = tl.load(results + (token * CHOSEN + turn) * width + columns, columns < written, 0.0)
        total += result.to(tl.float32) * tl.load(weights + token * CHOSEN + turn)
    put(out + token * width + columns, total, columns < width)
