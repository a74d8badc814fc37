"""A rank on one GPU."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.cuda.module_forward import run_module
from shardwise.backends.cuda.runner import CudaRunner, Results
from shardwise.backends.cuda.self_check.cases import cases_of_attention, cases_of_decoder, cases_of_matrices
from shardwise.backends.cuda.self_check.checker import Checker
from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend
from shardwise.backends.host_reads import HostReads
from shardwise.backends.interface import Capacity, Forward, Operations
from shardwise.backends.worker import LoadedDecoder, LoadedModule, MatrixUse, Worker
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import open_communicator
from shardwise.distributed.worker.process import RankProcess


class CudaWorker(Worker):
    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        super().__init__(process, setup, group)
        self._communicator = open_communicator(process, setup, group)
        self._gpu = CudaDevice.of(setup.device)
        self._communicator.capturable &= setup.uses_graphs
        self._checker = Checker(process, setup, self._communicator.capturable)

    def backend(self, rank: int, dtype: str, capacity: Capacity) -> RecordingBackend:
        return RecordingBackend(self._gpu, self._communicator, dtype, capacity)

    def runner(self, decoders: Sequence[LoadedDecoder]) -> CudaRunner:
        [decoder], forward = decoders, decoders[0].forward
        self._checker.check(decoder.backend, cases_of_decoder(forward), decoder.vocab_ranges)
        self.group.all_gather(b"")  # a rank that is still loading would leave the others' all-reduce spinning
        if decoder.places is not None:
            forward = _with_full_vocabulary(forward, self._gpu.tensor(decoder.places), len(decoder.vocab_range))
        runner: CudaRunner = decoder.backend.prepare(forward, decoder.vocab_ranges, decoder.rank)
        rank, grid = self.setup.rank, self.setup.grid
        takes_vectors = decoder.is_eagle_head or grid.stage_of(rank).start > grid.replica_of(rank).start
        if self._gpu.is_real:
            with self.first_steps():
                runner.warm_up(captures=not takes_vectors)
        self._checker.check_replay(runner, decoder.capacity)
        return runner

    def check_matrices(self, kernels: Any, uses: Iterable[MatrixUse]) -> None:
        self._checker.check(kernels.backend, cases_of_matrices(uses))

    def first_steps(self) -> AbstractContextManager[None]:
        return self._checker.first_steps()

    def module_runner(self, module: LoadedModule) -> CudaRunner:
        self._checker.check(module.kernels.backend, cases_of_attention(module.attentions), module.vocab_ranges)
        self.group.all_gather(b"")  # as for the decoder
        forward = partial(run_module, module.forward, module.kernels.activation_dtype)
        runner: CudaRunner = module.kernels.backend.prepare(forward, module.vocab_ranges, self.setup.index)
        runner.returns_logits = True
        runner.graph_check = partial(_reads_no_values, self.group)
        if not module.may_replay:  # nor may its steps be padded, since it takes their sizes from the chunks
            runner.graphs = None
        self._checker.check_replay(runner, module.kernels.backend.model_capacity)
        return runner


def _reads_no_values(group: ProcessGroup, work: Callable[[], Results]) -> tuple[Results, bool]:
    reads = HostReads()  # type: ignore[no-untyped-call]
    with reads.watching():
        results = work()
    return results, not any(group.all_gather(b"!" * reads.found))


def _with_full_vocabulary(forward: Forward, places: Tensor, width: int) -> Forward:
    """As `FullVocabulary`. `places` is on the device already, since a graph cannot copy it there."""

    def spread(ops: Operations) -> Tensor:
        logits: Tensor = forward(ops)
        return logits.new_full((len(logits), width), -torch.inf).index_copy_(1, places, logits[:, : len(places)])

    return spread
