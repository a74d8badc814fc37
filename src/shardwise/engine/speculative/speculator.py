"""How many draft tokens each step verifies. It counts and never times, so that a script repeats exactly."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.backends.interface import NO_TOKEN
from shardwise.engine.speculative.ngrams import LONGEST_MATCH, Ngrams
from shardwise.protocol.draft_tree import Draft, SpeculativeConfig, depths_of, subtree

_Situation = tuple[int, int]  # a draft token's choice, and for n-grams the length of its match
_FIRST_PATIENCE, _MOST_PATIENCE = 32, 1024  # steps with no draft, before one is tried anyway
_MARGIN = 1.03  # the costs are estimates, so a smaller gain is not worth having


class Room(NamedTuple):
    """What a sequence that is about to sample allows."""

    tokens: Sequence[int]
    depth: int


@dataclass
class _Rates:
    """Of acceptance. Older trials count for less."""

    memory: float  # in trials
    hits: dict[_Situation, float] = field(default_factory=lambda: defaultdict(float))
    trials: dict[_Situation, float] = field(default_factory=lambda: defaultdict(float))

    def note(self, situation: _Situation, is_hit: bool) -> None:
        kept = 1 - 1 / self.memory
        self.hits[situation] = self.hits[situation] * kept + is_hit
        self.trials[situation] = self.trials[situation] * kept + 1

    def estimate(self, situation: _Situation, prior: float) -> float:
        return (self.hits[situation] + 4 * prior) / (self.trials[situation] + 4)


@dataclass
class _History:
    rates: _Rates = field(default_factory=lambda: _Rates(24))
    ngrams: Ngrams = field(default_factory=Ngrams)
    draft: Draft = ()  # the last
    situations: Sequence[_Situation] = ()  # of its nodes


class _Candidate(NamedTuple):
    chance: float  # that it is accepted
    depth: int
    request: int
    node: int


class Speculator:
    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings, self._rates = settings, _Rates(200)
        self._histories: dict[int, _History] = defaultdict(_History)
        self._idle, self._patience = 0, _FIRST_PATIENCE
        self._batch = 0  # how many sequences the last plan was for

    def forget(self, request: int) -> None:
        self._histories.pop(request, None)

    def plan(self, rooms: Mapping[int, Room], step_tokens: int, most: int) -> dict[int, Draft]:
        """Up to `most` draft tokens: those that give the most tokens for the cost of the step."""
        candidates = sorted((each for item in rooms.items() for each in self._candidates(*item)), key=_likeliest_first)
        chosen = self._best(candidates[:most], len(rooms), step_tokens)
        self._batch = len(rooms) or self._batch
        if chosen:
            self._idle = 0
        elif candidates and most and not self._is_hopeless(step_tokens) and self._is_time_to_try():
            chosen = candidates[:1]
        kept = defaultdict(list)
        for candidate in chosen:
            kept[candidate.request].append(candidate.node)
        for request, nodes in kept.items():
            history = self._histories[request]
            history.draft = subtree(history.draft, sorted(nodes))
            history.situations = [history.situations[node] for node in sorted(nodes)]
        return {request: self._histories[request].draft for request in kept}

    def cut(self, request: int, nodes: int) -> None:
        """The cache has room for only the first of its draft."""
        history = self._histories[request]
        history.draft, history.situations = history.draft[:nodes], history.situations[:nodes]

    def can_sit_out(self, sequences: int) -> bool:
        """Whether the next step may be queued with no draft, before the last one's tokens are known."""
        if self._settings.kind == "model" and 0 < self._idle < self._patience - 1 and sequences >= self._batch:
            self._idle += 1
            return True
        return self._is_hopeless(sequences)

    def _is_hopeless(self, sequences: int) -> bool:
        """Whether a step's time goes more to its tokens than to the weights, so that drafts gain little."""
        return sequences * self._settings.token_cost > 1

    def learn(self, request: int, path: Sequence[int]) -> None:
        """`path` has the nodes that were accepted. Their children were put to the test, and no others."""
        history = self._histories[request]
        self._patience = max(_FIRST_PATIENCE, self._patience - len(path))  # or one bad spell would count for good
        for index, (node, situation) in enumerate(zip(history.draft, history.situations, strict=True)):
            if node.parent < 0 or node.parent in path:
                history.rates.note(situation, index in path)
                self._rates.note(situation, index in path)

    def _candidates(self, request: int, room: Room) -> list[_Candidate]:
        history, shape = self._histories[request], self._settings.shape
        history.draft, lengths = (
            history.ngrams.propose(room.tokens, shape) if self._settings.kind == "ngram" else (shape, [0] * len(shape))
        )
        history.situations = [(node.choice, length) for node, length in zip(history.draft, lengths, strict=True)]
        rates = {
            each: history.rates.estimate(each, self._rates.estimate(each, _prior(*each)))
            for each in set(history.situations)
        }
        chances: list[float] = []
        for node, situation in zip(history.draft, history.situations, strict=True):
            chances.append(
                rates[situation] * (node.token != NO_TOKEN) * (1 if node.parent < 0 else chances[node.parent])
            )
        depths = depths_of(history.draft)
        return [
            _Candidate(chance, depths[node], request, node)
            for node, chance in enumerate(chances)
            if chance and depths[node] <= room.depth
        ]

    def _best(self, candidates: list[_Candidate], sequences: int, step_tokens: int) -> list[_Candidate]:
        """Each level of depth is one more step of the draft, for all the sequences together."""
        per_token = self._settings.token_cost
        plain_cost = 1 + per_token * (step_tokens - 1)
        best, best_speed = list[_Candidate](), _MARGIN * sequences / plain_cost
        deepest = max((each.depth for each in candidates), default=0)
        per_level = self._settings.draft_cost * (1 + per_token * (sequences - 1))
        for depth in range(1 if per_level else deepest, deepest + 1):
            chosen, gain, cost = list[_Candidate](), float(sequences), plain_cost + depth * per_level
            for candidate in candidates:
                if candidate.chance * cost <= per_token * gain:
                    break
                if candidate.depth <= depth:
                    chosen.append(candidate)
                    gain, cost = gain + candidate.chance, cost + per_token
            if gain / cost > best_speed:
                best, best_speed = chosen, gain / cost
        return best

    def _is_time_to_try(self) -> bool:
        """Ever more seldom for a draft model, which must first catch up with the text."""
        self._idle += 1
        if self._idle < self._patience:
            return False
        self._idle = 0
        if self._settings.kind == "model":
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        return True


def _likeliest_first(candidate: _Candidate) -> tuple[float, int]:
    return -candidate.chance, candidate.depth


def _prior(choice: int, match_length: int) -> float:
    if choice:
        return 0.2 / choice
    return 0.9 * match_length / LONGEST_MATCH if match_length else 0.85
