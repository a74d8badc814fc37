"""A rank on the native kernels. It needs only NumPy, so it starts in a moment."""

from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.interface import Capacity
from shardwise.backends.model_runner import ModelRunner
from shardwise.backends.worker import LoadedModule, Worker
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import wait_style
from shardwise.distributed.worker.process import RankProcess


class CpuWorker(Worker):
    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        super().__init__(process, setup, group)
        self._arena = Arena(setup.expected_bytes)
        self._arena.touch_while(process.inbox.empty)

    def backend(self, rank: int, dtype: str, capacity: Capacity) -> CpuBackend:
        threads = self.setup.placement.threads
        return CpuBackend(dtype, capacity, self.group, threads, wait_style(self.setup), self._arena)

    def module_runner(self, module: LoadedModule) -> ModelRunner:
        from shardwise.backends.cpu.module_runner import CpuModuleRunner  # late, since it imports torch

        self._arena.release_rest()
        return CpuModuleRunner(module.kernels, module.forward, self.group, module.may_replay)
