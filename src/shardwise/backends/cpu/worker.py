"""A rank on the native kernels. It needs only NumPy, so it starts in a moment."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise import system
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.numa_arena import NumaArena
from shardwise.backends.cpu.weight_cache import CopiedArena, MappedArena, WeightSaver, weights_key
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.interface import Capacity
from shardwise.backends.model_runner import ModelRunner
from shardwise.backends.worker import LoadedModule, Worker
from shardwise.checkpoint.disk_cache import open_entry
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import wait_style
from shardwise.distributed.worker.process import RankProcess
from shardwise.host import Core
from shardwise.tensors.piece_readers import PieceReader, read_nothing


class CpuWorker(Worker):
    def __init__(self, process: RankProcess, setup: RankSetup, group: ProcessGroup) -> None:
        super().__init__(process, setup, group)
        self._members: list[Core] = []  # of the decoder's team, where it matters where each runs
        self._runs_module = False  # on torch's threads, which are not pinned
        members = setup.placement.members if setup.placement.pins_threads else []
        self._spans_nodes = len({member.node for member in members}) > 1
        self._arena = NumaArena(members) if self._spans_nodes else Arena(setup.expected_bytes)
        self._arena.touch_while(process.inbox.empty)
        self._saver = WeightSaver(process.shared_state, process.rank)

    @contextmanager
    def loading(self, identity: object) -> Iterator[PieceReader]:
        key = weights_key(identity, self.setup.index)
        earlier = len(self._arena.taken)  # by a model on its own code, whose draft this is
        if self.setup.placement.pins_threads and not self._runs_module:
            self._members = self.setup.placement.members
        with super().loading(identity) as read:
            if entry := open_entry(key, read) if key else None:
                # Cached pages lie on the node of whichever process read them first.
                is_copied = self._spans_nodes or system.has_several_nodes()
                self._arena = CopiedArena(entry, self._arena, read) if is_copied else MappedArena(entry)
            yield read_nothing if entry else read
        if key and not entry:
            self._saver.start(key, self._arena.taken[earlier:])
        if self._members:  # only now, since the threads that loaded would have inherited it
            system.pin_to(self._members[0].cpus)

    def backend(self, rank: int, dtype: str, capacity: Capacity) -> CpuBackend:
        threads = self.setup.placement.threads
        return CpuBackend(dtype, capacity, self.group, threads, wait_style(self.setup), self._arena, self._members)

    def module_runner(self, module: LoadedModule) -> ModelRunner:
        from shardwise.backends.cpu.module_runner import CpuModuleRunner  # late, since it imports torch

        self._runs_module = True
        self._arena.release_rest()
        return CpuModuleRunner(module.kernels, module.forward, self.group, module.may_replay)
