"""A rank on plain PyTorch."""

from collections.abc import Sequence
from functools import partial

from shardwise.backends.interface import Capacity
from shardwise.backends.model_runner import ModelRunner
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.backends.reference.module_forward import run_module
from shardwise.backends.worker import LoadedDecoder, LoadedModule, Worker
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import open_communicator
from shardwise.distributed.worker.process import RankProcess


class ReferenceWorker(Worker):
    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        super().__init__(process, setup, group)
        self._communicator = open_communicator(process, setup, group)

    def backend(self, rank: int, dtype: str, capacity: Capacity) -> ReferenceBackend:
        device, threads = self.setup.device, self.setup.placement.threads
        return ReferenceBackend(device, dtype, capacity, self.group, threads, self._communicator)

    def runner(self, decoders: Sequence[LoadedDecoder]) -> ModelRunner:
        [decoder] = decoders
        if decoder.places is not None:
            return super().runner(decoders)
        runner: ModelRunner = decoder.backend.prepare(decoder.forward, self._sampled(decoder.vocab_ranges))
        return runner

    def module_runner(self, module: LoadedModule) -> ModelRunner:
        forward = partial(run_module, module.forward)
        runner: ModelRunner = module.kernels.backend.prepare(forward, self._sampled(module.vocab_ranges))
        return runner

    def _sampled(self, vocab_ranges: Sequence[range]) -> int:
        """The size of the vocabulary, if the device is to sample."""
        return len(vocab_ranges[0]) if len(vocab_ranges) == 1 and self.setup.device.startswith("cuda") else 0
