"""What the device's sampler needs from the requests, and log-probabilities from its logits."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from shardwise.backends.sampling import Historian, Pick, Queued
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.sampling.noise import key_of
from shardwise.engine.sampling.sampler import SamplingState
from shardwise.protocol import logprobs
from shardwise.protocol.logprobs import Summary
from shardwise.protocol.messages import Logprobs

_LEAST, _MOST = 1e-30, 1e30  # factors that leave float32 scores finite


class Picker:
    """Gives the requests that have a bias or penalties a row of the history each. The longest unused is taken."""

    def __init__(self, historian: Historian) -> None:
        self._historian = historian
        self._slots: OrderedDict[object, tuple[int, bool]] = OrderedDict()  # by draw: and whether stops are barred

    def picks(self, wanted: Sequence[tuple[SamplingState, int] | None]) -> list[Pick]:
        """For each row of a step: its draw and the position of its token, or None if it samples none."""
        for draw, _ in filter(None, wanted):
            if draw.identity in self._slots:  # so that no other row of this step takes it
                self._slots.move_to_end(draw.identity)
        return [self._pick(*each) if each else Pick() for each in wanted]

    def _pick(self, draw: SamplingState, position: int) -> Pick:
        sampling, pick = draw.sampling, Pick()
        penalties = (_within(sampling.repetition_penalty), sampling.presence_penalty, sampling.frequency_penalty)
        bars_stops = position - len(draw.request.prompt) < sampling.min_tokens
        if sampling.logit_bias or sampling.rules or bars_stops or draw.constraint or penalties != (1, 0, 0):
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

    def _slot(self, draw: SamplingState, bars_stops: bool) -> int:
        slots, words = self._historian.history_shape
        slot, barred = self._slots.get(draw.identity, (None, None))
        if slot is None:
            slot = len(self._slots) if len(self._slots) < slots else self._slots.popitem(last=False)[1][0]
            marks = np.zeros(words, np.int32)
            marks[list(draw.seen)] = 1
            marks[list(draw.generated)] += 2 * np.fromiter(draw.generated.values(), np.int32)
            self._historian.write_history("marks", slot, marks)
        if barred != bars_stops or draw.has_changing_bias:
            biases = np.zeros(words, np.float32)
            draw.add_bias(biases)
            biases[draw.stops if bars_stops else []] = -math.inf
            if draw.constraint:
                biases[draw.ruled_out()] = -math.inf
            self._historian.write_history("biases", slot, biases)
        self._slots[draw.identity] = slot, bars_stops
        return slot


def logprobs_of(
    queued: Queued, rows: Sequence[int], tokens: Sequence[int], counts: Sequence[int], words: range, group: ProcessGroup
) -> list[Logprobs]:
    """For each row: that of its token, and of the likeliest. The ranks exchange only short summaries."""
    masses, ids, scores = queued.likeliest(rows, min(max(counts), len(words)))
    owned = [row for row, token in enumerate(tokens) if token in words]
    found_here = queued.logits_at([rows[row] for row in owned], [tokens[row] - words.start for row in owned])
    own_logits = dict(zip(owned, found_here, strict=True))
    summaries = [
        Summary(mass, ids[row, :count] + words.start, scores[row, :count], count >= len(words))
        for row, (mass, count) in enumerate(zip(masses, counts, strict=True))
    ]
    by_rank, found = zip(*gather(group, (summaries, own_logits)), strict=True)
    of_tokens = {row: logit for each in found for row, logit in each.items()}
    return [
        logprobs.logprobs(parts, counts[row], tokens[row], of_tokens[row])
        for row, parts in enumerate(zip(*by_rank, strict=True))
    ]


def _within(factor: float) -> float:
    return min(max(factor, _LEAST), _MOST)
