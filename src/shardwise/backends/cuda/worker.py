"""A rank on one GPU."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.cuda.module_forward import run_module
from shardwise.backends.cuda.runner import CudaRunner, Results
from shardwise.backends.host_reads import HostReads
from shardwise.backends.interface import Capacity, Forward, Operations
from shardwise.backends.worker import LoadedDecoder, LoadedModule, Worker
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import open_communicator
from shardwise.distributed.worker.process import RankProcess


class CudaWorker(Worker):
    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        super().__init__(process, setup, group)
        self._communicator = open_communicator(process, setup, group)
        self._gpu = CudaDevice.of(setup.device)

    def backend(self, rank: int, dtype: str, capacity: Capacity) -> CudaBackend:
        return CudaBackend(self._gpu, self._communicator, dtype, capacity)

    def runner(self, decoders: Sequence[LoadedDecoder]) -> CudaRunner:
        [decoder], forward = decoders, decoders[0].forward
        self.group.all_gather(b"")  # a rank that is still loading would leave the others' all-reduce spinning
        if decoder.places is not None:
            forward = _with_full_vocabulary(forward, self._gpu.tensor(decoder.places), len(decoder.vocab_range))
        runner: CudaRunner = decoder.backend.prepare(forward, decoder.vocab_ranges, decoder.rank)
        if self._gpu.is_real:
            runner.warm_up()
        return runner

    def module_runner(self, module: LoadedModule) -> CudaRunner:
        forward = partial(run_module, module.forward, module.kernels.activation_dtype)
        runner: CudaRunner = module.kernels.backend.prepare(forward, module.vocab_ranges, self.setup.index)
        runner.returns_logits = True
        runner.graph_check = partial(_reads_no_values, self.group)
        if not module.may_replay:  # nor may its steps be padded, since it takes their sizes from the chunks
            runner.graphs = None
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
