"""All the ranks in one process, each on an XLA device. To the engine they are one rank."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import jax
import numpy as np

from shardwise.backends.graph import Graph
from shardwise.backends.interface import Capacity
from shardwise.backends.worker import LoadedDecoder, Worker
from shardwise.backends.xla.backend import XlaBackend
from shardwise.backends.xla.devices import Devices
from shardwise.backends.xla.program import Program
from shardwise.backends.xla.runner import XlaRunner
from shardwise.backends.xla.settings import Buckets, XlaSettings
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.process import RankProcess
from shardwise.tensors.piece_readers import PieceReader


class XlaWorker(Worker):
    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        super().__init__(process, setup, group)
        self._settings: XlaSettings = setup.settings
        self._devices = Devices(self._settings, process.heartbeat)
        self.ranks = range(len(self._devices))
        self._runners: list[XlaRunner] = []
        self._readers = ExitStack()

    def loading(self, identity: object) -> AbstractContextManager[PieceReader]:
        """The reader stays open: a matrix is read only in `runner`, once every rank's shape is known."""
        return nullcontext(self._readers.enter_context(super().loading(identity)))

    def backend(self, rank: int, dtype: str, capacity: Capacity) -> XlaBackend:
        return XlaBackend(self._devices, rank, dtype, capacity)

    def runner(self, decoders: Sequence[LoadedDecoder]) -> XlaRunner:
        first, capacity = decoders[0], decoders[0].capacity
        graphs = [Graph(each.forward) for each in decoders]
        program = Program(self._devices, graphs, capacity, sums_given=not first.is_eagle_head)
        token_ids = [
            np.array(each.vocab_range) if each.places is None else each.vocab_range.start + each.places
            for each in decoders
        ]
        vocabulary, buckets = sum(map(len, first.vocab_ranges)), Buckets(self._settings.buckets, capacity)
        prefix = "draft-" if self._runners else ""
        self._runners.append(XlaRunner(self._devices, program, token_ids, vocabulary, capacity, buckets, prefix))
        return self._runners[-1]

    def held_bytes(self, counted: Ready) -> Ready:
        """With the padding, which only the programs know."""
        weights = [array for each in self._runners for array in each.program.arrays]
        caches = jax.tree.leaves([cache.pages for each in self._runners for cache in each.program.caches])
        return Ready(_bytes_of(weights) // len(self.ranks), _bytes_of(caches) // len(self.ranks))

    def compile_some(self) -> tuple[int, int]:
        return sum(each.compile_some() for each in self._runners), sum(len(each.recipes) for each in self._runners)

    def busy(self) -> AbstractContextManager[None]:
        return self._devices.busy()  # reading and writing compile small programs


def _bytes_of(arrays: Sequence[jax.Array]) -> int:
    return sum({id(array): array.nbytes for array in arrays}.values())
