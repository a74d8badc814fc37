"""Filters and log-probabilities over the whole vocabulary, from a short summary of each rank's part."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwise.protocol.messages import Logprobs, SamplingMetadata
from shardwise.tensors.dtypes import Array


class Summary(NamedTuple):
    log_mass: float  # logsumexp of all of the rank's scores
    ids: Array  # its best tokens, in no order
    scores: Array
    complete: bool  # whether those are all that it has


def penalize_repeats(scores: Array, places: set[int], penalty: float) -> None:
    seen = np.fromiter(places, np.intp)
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)


def summarize(scores: Array, first_id: int, count: int) -> Summary:
    count = min(count, len(scores))
    best = np.argpartition(scores, -count)[-count:] if count else np.empty(0, np.intp)
    peak = float(scores.max(initial=-math.inf))
    log_mass = peak + math.log(np.exp(scores - peak).sum(dtype=np.float64)) if math.isfinite(peak) else peak
    return Summary(log_mass, best + first_id, scores[best], count == len(scores))


def log_mass(parts: Sequence[Summary]) -> float:
    return float(np.logaddexp.reduce([part.log_mass for part in parts]))


def logprobs(parts: Sequence[Summary], count: int, token: int, logit: float) -> Logprobs:
    """That of `token`, then those of the `count` likeliest."""
    ids, scores = (np.concatenate([part.ids for part in parts]), np.concatenate([part.scores for part in parts]))
    total = log_mass(parts)
    best = np.lexsort((ids, -scores))[:count]
    return {token: logit - total} | {int(ids[i]): float(scores[i]) - total for i in best}


def cutoff(parts: Sequence[Summary], sampling: SamplingMetadata) -> float | None:
    """The lowest score that top_k, then top_p, then min_p let through; None if the summaries are too short."""
    scores = np.sort(np.concatenate([part.scores for part in parts]))[::-1]
    lowest = -math.inf
    if sampling.top_k:
        scores = scores[: sampling.top_k]
        lowest = scores[-1]
    if sampling.top_p < 1:
        # Below this, a rank may have tokens that its summary leaves out.
        certain = max((part.scores.min() for part in parts if not part.complete), default=-math.inf)
        total = np.logaddexp.reduce(scores) if sampling.top_k else log_mass(parts)
        covered = int(np.searchsorted(np.exp(scores - total).cumsum(), sampling.top_p))
        if not sampling.top_k and certain > (scores[covered] if covered < len(scores) else -math.inf):
            return None
        lowest = scores[min(covered, len(scores) - 1)]
    if sampling.min_p:
        lowest = max(lowest, scores[0] + math.log(sampling.min_p))
    return float(lowest)
