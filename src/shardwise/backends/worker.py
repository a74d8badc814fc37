"""The half of a platform that runs on a rank."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwise.backends.interface import Backend, Capacity, Forward
from shardwise.backends.model_runner import FullVocabulary, ModelRunner
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.process import RankProcess
from shardwise.tensors.dtypes import Array


class LoadedDecoder(NamedTuple):
    """One rank's shard of a model or of its draft."""

    backend: Any  # as `Worker.backend` made it
    forward: Forward
    capacity: Capacity
    vocab_ranges: Sequence[range]  # of all the ranks
    rank: int
    places: Array | None  # of its logits within its range, if it scores only some tokens
    has_logits: bool  # or else its rows go to a later stage
    is_draft: bool
    is_eagle_head: bool

    @property
    def vocab_range(self) -> range:
        return self.vocab_ranges[self.rank]


class Worker(ABC):
    """It is made before the job arrives, so its slow work overlaps the caller's import of transformers."""

    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        self.setup, self.group = setup, group
        self.ranks = range(setup.index, setup.index + 1)  # those of its stage that this process runs

    @abstractmethod
    def backend(self, rank: int, dtype: str, capacity: Capacity) -> Backend:
        """What the loader hands a rank's weights to."""

    def runner(self, decoders: Sequence[LoadedDecoder]) -> ModelRunner:
        """`decoders` has one for each of `ranks`. By default that is one, whose backend has `prepare`."""
        [decoder] = decoders
        runner: ModelRunner = decoder.backend.prepare(decoder.forward)
        return runner if decoder.places is None else FullVocabulary(runner, decoder.places, len(decoder.vocab_range))

    def held_bytes(self, counted: Ready) -> Ready:
        """On each device, given what the loader counted."""
        return counted

    def compile_some(self) -> tuple[int, int]:
        """On a platform that compiles ahead: how many programs are still to do afterwards, and of how many."""
        return 0, 0

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Around reading or writing weights and caches, in case that takes long with no sign of progress."""
        return contextlib.nullcontext()
