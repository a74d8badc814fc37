"""The half of a platform that runs on a rank."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from shardwise.backends.interface import Attention, Backend, Capacity, Forward, Matrix
from shardwise.backends.model_runner import FullVocabulary, ModelRunner
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.process import RankProcess
from shardwise.tensors.dtypes import Array
from shardwise.tensors.piece_readers import PieceReader, reading_on_threads

if TYPE_CHECKING:
    from shardwise.backends.tensor_kernels import ModuleForward


@dataclass(frozen=True)
class LoadedDecoder:
    """One rank's shard of a model or of its draft."""

    backend: Any  # as `Worker.backend` made it
    forward: Forward
    capacity: Capacity
    vocab_ranges: Sequence[range]  # of all the ranks; none if its rows go to a later stage
    rank: int
    token_ids: Sequence[int] | None  # those that the ranks score, if that is not all
    is_eagle_head: bool

    @property
    def vocab_range(self) -> range:
        return self.vocab_ranges[self.rank]

    @property
    def places(self) -> Array | None:
        """Of its logits within its range, if it scores only some tokens."""
        if self.token_ids is None:
            return None
        own = self.vocab_range
        return np.array([token - own.start for token in self.token_ids if token in own], np.int64)


@dataclass(frozen=True)
class LoadedModule:
    """One rank's shard of a model that runs on its own code."""

    kernels: Any  # as its backend's `for_tensors` made them
    forward: "ModuleForward"
    vocab_ranges: Sequence[range]  # of all the ranks; none if the device is not to sample
    may_replay: bool  # whether the forward learns of a step only through its operations
    attentions: Sequence[Attention] = ()  # that it passes to `attend`


class MatrixUse(NamedTuple):
    """Which of the `TensorKernels` a model's own code calls with a weight."""

    kind: Literal["product", "stack", "table"]
    matrices: Sequence[Matrix]  # one, unless it is a stack
    has_bias: bool


class Worker(ABC):
    """It is made before the job arrives, so its slow work overlaps the caller's import of transformers."""

    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        self.setup, self.group = setup, group
        self.ranks = range(setup.index, setup.index + 1)  # those of its stage that this process runs

    @abstractmethod
    def backend(self, rank: int, dtype: str, capacity: Capacity) -> Backend:
        """What the loader hands a rank's weights to."""

    def loading(self, identity: object) -> contextlib.AbstractContextManager[PieceReader]:
        """Around loading a decoder and its draft. `identity` is all that decides their weights, or None."""
        return reading_on_threads(self.setup.placement.threads)

    def runner(self, decoders: Sequence[LoadedDecoder]) -> ModelRunner:
        """For the model, and then for any draft. `decoders` has one for each of `ranks`.

        By default that is one, whose backend has `prepare`.
        """
        [decoder] = decoders
        runner: ModelRunner = decoder.backend.prepare(decoder.forward)
        return runner if decoder.places is None else FullVocabulary(runner, decoder.places, len(decoder.vocab_range))

    def module_runner(self, module: LoadedModule) -> ModelRunner:
        """For a model's own code. By default the backend runs it like a decoder's forward."""
        from shardwise.backends.reference.module_forward import run_module  # late, since it imports torch

        runner: ModelRunner = module.kernels.backend.prepare(partial(run_module, module.forward))
        return runner

    def check_matrices(self, kernels: Any, uses: Iterable[MatrixUse]) -> None:  # noqa: B027
        """For a model's own code, on a platform that checks its kernels at start-up."""

    def first_steps(self) -> contextlib.AbstractContextManager[None]:
        """Around those of a model's own code, on a platform that has a slower way to run it should they fail."""
        return contextlib.nullcontext()

    def held_bytes(self, counted: Ready) -> Ready:
        """On each device, given what the loader counted."""
        return counted

    def compile_some(self) -> tuple[int, int]:
        """On a platform that compiles ahead: how many programs are still to do afterwards, and of how many."""
        return 0, 0

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Around reading or writing weights and caches, in case that takes long with no sign of progress."""
        return contextlib.nullcontext()
