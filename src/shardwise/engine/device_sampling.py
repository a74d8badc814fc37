"""What the device's sampler needs from the requests, and log-probabilities from its logits."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.card import Card
from shardwise.backends.cuda.sampler import History, Pick
from shardwise.collectives.group import Group, gather
from shardwise.engine import distribution
from shardwise.engine.distribution import Summary
from shardwise.engine.messages import Logprobs
from shardwise.engine.noise import key_of
from shardwise.engine.sampler import Draw

_LEAST, _MOST = 1e-30, 1e30  # factors that leave float32 scores finite


class Picker:
    """Gives the requests that have a bias or penalties a row of the history each. The longest unused is taken."""

    def __init__(self, card: Card, history: History) -> None:
        self._card, self._history = card, history
        self._slots: OrderedDict[object, tuple[int, bool]] = OrderedDict()  # by draw: and whether stops are barred

    def picks(self, wanted: Sequence[tuple[Draw, int] | None]) -> list[Pick]:
        """For each row of a step: its draw and the position of its token, or None if it samples none."""
        for draw, _ in filter(None, wanted):
            if draw.identity in self._slots:  # so that no other row of this step takes it
                self._slots.move_to_end(draw.identity)
        return [self._pick(*each) if each else Pick() for each in wanted]

    def _pick(self, draw: Draw, position: int) -> Pick:
        sampling, pick = draw.sampling, Pick()
        penalties = (_within(sampling.repetition_penalty), sampling.presence_penalty, sampling.frequency_penalty)
        bars_stops = position - len(draw.request.prompt) < sampling.min_tokens
        if sampling.logit_bias or bars_stops or draw.constraint or penalties != (1, 0, 0):
            pick = Pick(0, 0, self._slot(draw, bars_stops), *pick[3:7], *penalties)
        if not sampling.temperature:
            return pick
        temperature = _within(sampling.temperature)
        return Pick(
            *key_of(sampling.seed, draw.request.index, position),
            pick.slot,
            temperature,
            sampling.top_k or math.inf,
            _within(sampling.top_p) if sampling.top_p < 1 else math.inf,
            -temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
            *penalties,
        )

    def _slot(self, draw: Draw, bars_stops: bool) -> int:
        slots, words = self._history.marks.shape
        slot, barred = self._slots.get(draw.identity, (None, None))
        if slot is None:
            slot = len(self._slots) if len(self._slots) < slots else self._slots.popitem(last=False)[1][0]
            marks = np.zeros(words, np.int32)
            marks[list(draw.seen)] = 1
            marks[list(draw.generated)] += 2 * np.fromiter(draw.generated.values(), np.int32)
            self._card.write(self._history.marks[slot], marks)
        if barred != bars_stops or draw.constraint:
            biases = np.zeros(words, np.float32)
            biases[list(draw.bias)] = list(draw.bias.values())
            biases[draw.stops if bars_stops else []] = -math.inf
            if draw.constraint:
                biases[draw.ruled_out()] = -math.inf
            self._card.write(self._history.biases[slot], biases)
        self._slots[draw.identity] = slot, bars_stops
        return slot


def logprobs_of(
    logits: Tensor, tokens: Sequence[int], counts: Sequence[int], words: range, group: Group
) -> list[Logprobs]:
    """For each row: that of its token, and of the likeliest. Only short summaries leave the device."""
    logits = logits.float()
    scores, ids = (each.cpu().numpy() for each in logits.topk(min(max(counts), len(words))))
    owned = [(row, token - words.start) for row, token in enumerate(tokens) if token in words]
    rows, columns = torch.tensor(owned, dtype=torch.int64, device=logits.device).view(-1, 2).T
    own_logits = dict(zip(rows.tolist(), logits[rows, columns].tolist(), strict=True))
    summaries = [
        Summary(mass, ids[row, :count] + words.start, scores[row, :count], count >= len(words))
        for row, (mass, count) in enumerate(zip(logits.logsumexp(1).tolist(), counts, strict=True))
    ]
    by_rank, found = zip(*gather(group, (summaries, own_logits)), strict=True)
    of_tokens = {row: logit for each in found for row, logit in each.items()}
    return [
        distribution.logprobs(parts, counts[row], tokens[row], of_tokens[row])
        for row, parts in enumerate(zip(*by_rank, strict=True))
    ]


def _within(factor: float) -> float:
    return min(max(factor, _LEAST), _MOST)
