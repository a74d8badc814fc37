"""What the device's sampler needs from the requests, and log-probabilities from its logits."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from shardwise.backends.sampling import OnDeviceSampler, Pick, Samples
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.engine.sampling.noise import key_of
from shardwise.engine.sampling.state import SamplingState
from shardwise.protocol import logprobs
from shardwise.protocol.logprobs import Summary
from shardwise.protocol.messages import Logprobs, SamplingMetadata

_LEAST, _MOST = 1e-30, 1e30  # factors that leave float32 scores finite


class Picker:
    """Gives the requests that have a bias or penalties a row of the history each. The longest unused is taken."""

    def __init__(self, sampler: OnDeviceSampler) -> None:
        self._sampler = sampler
        self._slots: OrderedDict[object, tuple[int, bool]] = OrderedDict()  # by state: and whether stops are barred

    def picks(self, wanted: Sequence[tuple[SamplingState, int] | None]) -> list[Pick]:
        """For each row of a step: its state and the position of its token, or None if it samples none."""
        for state, _ in filter(None, wanted) if self._slots else ():
            if state.identity in self._slots:  # so that no other row of this step takes it
                self._slots.move_to_end(state.identity)
        return [self._pick(*each) if each else Pick() for each in wanted]

    def _pick(self, state: SamplingState, position: int) -> Pick:
        sampling, request = state.sampling, state.request
        pick = state.pick = state.pick or _settings_of(sampling)
        bars_stops = position - len(request.prompt) < sampling.min_tokens
        has_history = bars_stops or state.has_penalties or state.constraint or sampling.logit_bias or sampling.rules
        if not has_history and not sampling.temperature:
            return pick
        key = key_of(sampling.seed, request.index, position) if sampling.temperature else (0, 0)
        return Pick._make((*key, self._slot(state, bars_stops) if has_history else -1, *pick[3:]))

    def _slot(self, state: SamplingState, bars_stops: bool) -> int:
        slots, width = self._sampler.history_shape
        slot, barred = self._slots.get(state.identity, (None, None))
        if slot is None:
            slot = len(self._slots) if len(self._slots) < slots else self._slots.popitem(last=False)[1][0]
            marks = np.zeros(width, np.int32)
            marks[list(state.seen)] = 1
            marks[list(state.generated)] += 2 * np.fromiter(state.generated.values(), np.int32)
            self._sampler.write_history("marks", slot, marks)
        if barred != bars_stops or state.has_changing_bias:
            biases = np.zeros(width, np.float32)
            state.add_bias(biases)
            biases[state.stops if bars_stops else []] = -math.inf
            if state.constraint:
                biases[state.ruled_out()] = -math.inf
            self._sampler.write_history("biases", slot, biases)
        self._slots[state.identity] = slot, bars_stops
        return slot


def logprobs_of(
    samples: Samples,
    rows: Sequence[int],
    tokens: Sequence[int],
    counts: Sequence[int],
    vocab_range: range,
    group: ProcessGroup,
) -> list[Logprobs]:
    """For each row: that of its token, and of the likeliest. The ranks exchange only short summaries."""
    masses, ids, scores = samples.likeliest(rows, min(max(counts), len(vocab_range)))
    owned = [row for row, token in enumerate(tokens) if token in vocab_range]
    found_here = samples.logits_at([rows[row] for row in owned], [tokens[row] - vocab_range.start for row in owned])
    own_logits = dict(zip(owned, found_here, strict=True))
    summaries = [
        Summary(mass, ids[row, :count] + vocab_range.start, scores[row, :count], count >= len(vocab_range))
        for row, (mass, count) in enumerate(zip(masses, counts, strict=True))
    ]
    by_rank, found = zip(*gather(group, (summaries, own_logits)), strict=True)
    of_tokens = {row: logit for each in found for row, logit in each.items()}
    return [
        logprobs.logprobs(parts, counts[row], tokens[row], of_tokens[row])
        for row, parts in enumerate(zip(*by_rank, strict=True))
    ]


def _settings_of(sampling: SamplingMetadata) -> Pick:
    """All but the noise and the slot."""
    pick = Pick(
        repetition_penalty=_within(sampling.repetition_penalty),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
    )
    if not sampling.temperature:
        return pick
    temperature = _within(sampling.temperature)
    return pick._replace(
        temperature=temperature,
        top_k=sampling.top_k or math.inf,
        top_p=_within(sampling.top_p) if sampling.top_p < 1 else math.inf,
        reach=-temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
    )


def _within(factor: float) -> float:
    return min(max(factor, _LEAST), _MOST)
