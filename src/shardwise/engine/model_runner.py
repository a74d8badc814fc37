"""One decoder's step, from chunks to chosen tokens. A model and its draft have a runner each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from shardwise.backends.interface import Chunk, StepRunner
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.engine.sampling.sampler import Choice, Row, Sampler, SamplingState
from shardwise.tensors.dtypes import Array


class Output(NamedTuple):
    """A row of a step's logits."""

    draw: SamplingState
    position: int  # of the token that they predict
    runners_up: int | None = None  # how many of the likeliest tokens a draft wants to know

    @property
    def wants_tokens(self) -> bool:
        return self.draw.request.wants == "tokens"

    @property
    def known(self) -> int | None:
        prompt = self.draw.request.prompt
        return prompt[self.position] if self.position < len(prompt) else None

    @property
    def is_sampled(self) -> bool:
        return self.wants_tokens and self.known is None

    @property
    def logprobs(self) -> int | None:
        if self.runners_up is not None:
            return self.runners_up or None
        return self.draw.sampling.logprobs if self.known is None else self.draw.sampling.prompt_logprobs


class Computed(NamedTuple):
    choices: list[Choice | None]  # by output; None for one that wants no token
    arrays_of: Callable[[slice], list[Array]]  # some outputs' captured states, and then this rank's logits
    shared: Array | None  # by token


class Runner(Protocol):
    words: range

    def compute(
        self, chunks: Sequence[Chunk], outputs: Sequence[Output], captures: bool = False, shares: bool = False
    ) -> Computed:
        """`shares` says whether the decoder's forward shares rows."""

    def rule_out(self, ids: Array) -> None:
        """From now on these are never sampled. Their logits stay as they are."""


class HostRunner:
    """Samples in NumPy, when a step has ended."""

    def __init__(self, run: StepRunner, group: ProcessGroup, words: range) -> None:
        self._run, self._sampler, self.words = run, Sampler(group, words), words

    def compute(
        self, chunks: Sequence[Chunk], outputs: Sequence[Output], captures: bool = False, shares: bool = False
    ) -> Computed:
        logits, states = self._run(chunks, captures)
        shared = states.pop() if shares else None
        rows = [Row(logits[row], o.draw, o.known, o.logprobs) for row, o in enumerate(outputs) if o.wants_tokens]
        chosen = iter(self._sampler.choose(rows))
        choices = [next(chosen) if each.wants_tokens else None for each in outputs]
        return Computed(choices, lambda rows: [each[rows] for each in (*states, logits)], shared)

    def rule_out(self, ids: Array) -> None:
        self._sampler.ruled_out = places_in(self.words, ids)


def places_in(words: range, ids: Array) -> Array:
    """Of those of the ids that a rank has, among its logits."""
    places: Array = ids[(ids >= words.start) & (ids < words.stop)] - words.start
    return places
