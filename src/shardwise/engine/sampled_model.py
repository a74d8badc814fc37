"""A model runner and its sampler: a step from chunks to chosen tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwise.backends.interface import Chunk
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import Samples
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.engine.sampling.device_inputs import Picker, logprobs_of
from shardwise.engine.sampling.sampler import Choice, Row, Sampler
from shardwise.engine.sampling.scanning_sampler import ScanningSampler
from shardwise.engine.sampling.state import SamplingState
from shardwise.protocol.messages import Logprobs
from shardwise.tensors.dtypes import Array


class Output:
    """A row of a step's logits."""

    __slots__ = ("is_sampled", "known", "logprobs", "position", "state", "wants_tokens")

    def __init__(self, state: SamplingState, position: int, runners_up: int | None = None) -> None:
        """They predict the token at `position`. `runners_up` is how many of the likeliest a draft wants to know."""
        request, sampling = state.request, state.sampling
        self.state, self.position, self.wants_tokens = state, position, request.wants == "tokens"
        self.known = request.prompt[position] if position < len(request.prompt) else None
        self.is_sampled = self.wants_tokens and self.known is None
        self.logprobs = sampling.logprobs if self.known is None else sampling.prompt_logprobs
        if runners_up is not None:
            self.logprobs = runners_up or None


class Computed(NamedTuple):
    choices: list[Choice | None]  # by output; None for one that wants no token
    arrays_of: Callable[[slice], list[Array]]  # some outputs' captured states, and then this rank's logits
    shared: Array | None  # by token


class SampledModel:
    """A model and its draft have one each. The runner's device or threads sample if they can, or else NumPy does."""

    def __init__(self, runner: ModelRunner, group: ProcessGroup, vocab_range: range) -> None:
        self.runner, self._group, self.vocab_range = runner, group, vocab_range
        scanner = runner.scanner(vocab_range)
        self._sampler = ScanningSampler(scanner, group, vocab_range) if scanner else Sampler(group, vocab_range)
        self._picker = Picker(runner.sampler) if runner.sampler else None

    def rule_out(self, ids: Array) -> None:
        """From now on these are never sampled. Their logits stay as they are."""
        places = ids[(ids >= self.vocab_range.start) & (ids < self.vocab_range.stop)] - self.vocab_range.start
        (self.runner.sampler or self._sampler).rule_out(places)

    def compute(
        self, chunks: Sequence[Chunk], outputs: Sequence[Output], captures: bool = False, shares: bool = False
    ) -> Computed:
        """`shares` says whether the decoder's forward shares rows."""
        return self.finish(self.start(chunks, outputs, captures), outputs, shares)

    def start(self, chunks: Sequence[Chunk], outputs: Sequence[Output], captures: bool = False) -> Logits | Samples:
        if not self._picker:
            return self.runner.run(chunks, captures)
        picks = self._picker.picks([(each.state, each.position) if each.is_sampled else None for each in outputs])
        return self.runner.run(chunks, captures, picks)

    def finish(self, result: Logits | Samples, outputs: Sequence[Output], shares: bool = False) -> Computed:
        return (
            self._sample(result, outputs, shares) if isinstance(result, Logits) else self._read(result, outputs, shares)
        )

    def _sample(self, result: Logits, outputs: Sequence[Output], shares: bool) -> Computed:
        logits, states = result
        shared = states.pop() if shares else None
        rows = [Row(logits[row], o.state, o.known, o.logprobs) for row, o in enumerate(outputs) if o.wants_tokens]
        chosen = iter(self._sampler.choose(rows))
        choices = [next(chosen) if each.wants_tokens else None for each in outputs]
        return Computed(choices, lambda rows: [each[rows] for each in (*states, logits)], shared)

    def _read(self, samples: Samples, outputs: Sequence[Output], shares: bool) -> Computed:
        tokens = [
            None if token < 0 else token if each.known is None else each.known
            for each, token in zip(outputs, samples.tokens(), strict=True)
        ]
        scored = [
            (row, token, each.logprobs)
            for row, (each, token) in enumerate(zip(outputs, tokens, strict=True))
            if token is not None and each.logprobs is not None
        ]
        logprobs: dict[int, Logprobs] = {}
        if scored:
            rows, chosen, counts = zip(*scored, strict=True)
            found = logprobs_of(samples, rows, chosen, counts, self.vocab_range, self._group)
            logprobs = dict(zip(rows, found, strict=True))
        return Computed(
            [Choice(token, logprobs.get(row)) for row, token in enumerate(tokens)],
            lambda rows: samples.arrays(rows, shares),
            samples.shared() if shares else None,
        )
