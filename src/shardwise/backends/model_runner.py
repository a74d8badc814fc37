"""What the engine runs its steps on: the decoder on some backend, or a model's own code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.backends.interface import Chunk
from shardwise.backends.sampling import LogitScanner, OnDeviceSampler, Pick, Samples
from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import Array


class Logits(NamedTuple):
    """A finished step's results, on the host."""

    values: Array  # float32 [outputs, this rank's vocabulary]; they may be changed, and last until the next step
    states: list[Array]  # the captures, then any shared rows


class ModelRunner(ABC):
    """One rank's shard of a model. All the ranks of a stage make the same calls."""

    sampler: OnDeviceSampler | None = None  # with one, `run` only queues the step, and gives `Samples`

    @abstractmethod
    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits | Samples:
        """With a sampler, `picks` has one for each output, and an id of -1 - i is the last step's sample in row i."""

    def scanner(self, vocab_range: range) -> LogitScanner | None:
        """For sampling from its `Logits`, if it has something faster than NumPy."""
        return None

    def open_request(self, request: int, prompt: list[int], inputs: Mapping[str, Array] | None) -> None:  # noqa: B027
        """Before its first chunk. `inputs` are what the model takes beside tokens, such as images."""

    def close_request(self, request: int) -> None:  # noqa: B027
        """After its last chunk."""

    def take_errors(self) -> Mapping[int, ShardwiseError]:
        """By request, those of the last step that end only their own request."""
        return {}


class FullVocabulary(ModelRunner):
    """An EAGLE-3 head scores only some tokens. The sampler wants a rank's whole range, so others get minus infinity."""

    def __init__(self, runner: ModelRunner, places: Array, width: int) -> None:
        self._runner, self._places, self._width = runner, places, width

    def scanner(self, vocab_range: range) -> LogitScanner | None:
        return self._runner.scanner(vocab_range)

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        scored = self._runner.run(chunks, capturing)
        assert isinstance(scored, Logits)
        values = np.full((len(scored.values), self._width), -np.inf, np.float32)
        values[:, self._places] = scored.values[:, : len(self._places)]
        return Logits(values, scored.states)


class WithoutPlaceholders(ModelRunner):
    """For a model that reads other ids in place of some. The caller, the sampler and the prefix cache keep those."""

    def __init__(self, runner: ModelRunner, read_as: Mapping[int, int]) -> None:
        self._runner, self._read_as, self.sampler = runner, read_as, runner.sampler

    def scanner(self, vocab_range: range) -> LogitScanner | None:
        return self._runner.scanner(vocab_range)

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits | Samples:
        if self.sampler and any(chunk.tokens[0] < 0 for chunk in chunks):
            self.sampler.replace_sampled(self._read_as)
        chunks = [chunk._replace(tokens=list(map(self._read_as.get, chunk.tokens, chunk.tokens))) for chunk in chunks]
        return self._runner.run(chunks, capturing, picks)
