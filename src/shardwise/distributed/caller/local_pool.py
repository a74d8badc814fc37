"""The ranks of this host: starting them, carrying their messages, and noticing when one dies."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shardwise import native, system
from shardwise.distributed.caller.pool import Listener, Pool
from shardwise.distributed.caller.spare_ranks import COMMAND, claim_spare, rank_environment
from shardwise.distributed.channel import LOOPBACK, Channel, listen
from shardwise.distributed.links import chosen_address
from shardwise.distributed.rank_setup import Ready
from shardwise.distributed.shared_state import SharedState
from shardwise.distributed.worker.process import Raised
from shardwise.errors import RankFailed, ShardwiseError
from shardwise.host import Host
from shardwise.sharding.grid import Grid

_SAVING_STALL_SECONDS = 10


@dataclass(frozen=True)
class Rank:
    pid: int
    device: str
    weight_bytes: int
    cache_bytes: int = 0
    host: str = "localhost"


@dataclass(frozen=True)
class Role:
    module: str  # of shardwise.worker
    exchange: int = -1  # a shared file for the ranks to inherit
    runs_users_program: bool = False  # which prints, and may use torch.distributed
    uses_nccl: bool = False  # NCCL meets at a store
    keeps_freed_memory: bool = False  # new pages for each call's large tensors can cost more than computing them


class HostRanks(NamedTuple):
    """A host's part of the ranks."""

    ranks: range
    address: str | None = None  # at which the other hosts reach it, if there are any


class RankPool(Pool):
    def __init__(self, role: Role, grid: Grid, listener: Listener, part: HostRanks | None = None) -> None:
        self._role, self.part = role, part or HostRanks(range(grid.ranks))
        self._is_whole = len(self.part.ranks) == grid.ranks
        self._host = Host()
        self._earlier_kills = self._host.out_of_memory_kills()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._channels: dict[int, Channel] = {}
        self.addresses: list[tuple[str, int]] = []  # at which its ranks listen for those of other hosts
        super().__init__(grid, listener)

    def close(self) -> None:
        try:
            if os.getpid() == self._owner and self.pids:
                self._wait_for_saving()
        finally:
            super().close()

    def _wait_for_saving(self) -> None:
        """Or a short run would never leave its weights in the cache. Ctrl-C or a stalled disk ends the wait."""
        self.shared_state.closing[:] = 1
        seen, deadline = 0, 0.0
        while (progress := int(self.shared_state.saving.sum())) and not self._ended.wait(0.005):
            if progress != seen:
                seen, deadline = progress, time.monotonic() + _SAVING_STALL_SECONDS
            elif time.monotonic() > deadline:
                return

    def _start(self) -> list[Callable[[], None]]:
        ranks, role = self._grid.ranks, self._role
        shared_bytes = SharedState.counter_bytes(ranks)
        if native.is_built():
            shared_bytes += native.module().SharedGroup.bytes_needed(ranks)
        with contextlib.ExitStack() as inherited:
            try:
                shared_file = system.create_shared_file(shared_bytes)
            except OSError as error:
                raise ShardwiseError(
                    f"The ranks need {shared_bytes:,} bytes of shared memory, and only "
                    f"{self._host.free_memory()[0]:,} bytes of memory are free or its device is full: {error}"
                ) from error
            inherited.callback(os.close, shared_file)
            self.shared_state = SharedState(shared_file, ranks)
            rendezvous, store_port = -1, 0
            needs_store = role.runs_users_program or role.uses_nccl or not native.is_built()
            if needs_store and 0 in self.part.ranks:
                listener = inherited.enter_context(listen(LOOPBACK))
                rendezvous, store_port = listener.fileno(), listener.getsockname()[1]
            inward, outward = self._link_stages(inherited)
            for rank in self.part.ranks:
                ours, theirs = socket.socketpair()
                self._channels[rank] = Channel(ours)
                with theirs:
                    ring = inward.get(rank, -1), outward.get(rank, -1)
                    descriptors = [theirs.fileno(), shared_file, rendezvous, role.exchange, *ring]
                    self._spawn(rank, store_port, [*descriptors, self._listen_for_hosts(inherited)])
        return [partial(self._receive, rank) for rank in self.part.ranks]

    def _link_stages(self, inherited: contextlib.ExitStack) -> tuple[dict[int, int], dict[int, int]]:
        """By rank: its sockets from the stage before and to the next, where those are on this host."""
        inward, outward = {}, {}
        for sender in (stage.start for stage in self._grid.stages if stage.start in self.part.ranks):
            if sender != (receiver := self._grid.neighbour(sender, 1)) and receiver in self.part.ranks:
                outward[sender], inward[receiver] = (inherited.enter_context(s).fileno() for s in socket.socketpair())
        return inward, outward

    def _listen_for_hosts(self, inherited: contextlib.ExitStack) -> int:
        if self.part.address is None:
            return -1
        listener = inherited.enter_context(listen(chosen_address() or self.part.address))
        self.addresses.append(listener.getsockname()[:2])
        return listener.fileno()

    def _spawn(self, rank: int, store_port: int, descriptors: list[int]) -> None:
        arguments = list(map(str, [rank, self._grid.ranks, self._owner, store_port]))
        environment = rank_environment(self._role.keeps_freed_memory, self._role.runs_users_program)
        spare = claim_spare(arguments, descriptors, environment) if self._role.module == "generation" else None
        self._processes[rank] = spare or subprocess.Popen(
            [*COMMAND, self._role.module, *arguments, *map(str, descriptors)],
            pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
            stdin=subprocess.DEVNULL,
            stdout=None if self._role.runs_users_program else subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # the terminal's Ctrl-C is for the caller alone
        )
        self.pids.append(self._processes[rank].pid)

    def _deliver(self, ranks: Sequence[int], payload: bytes) -> None:
        for rank in ranks:
            with contextlib.suppress(OSError):  # the rank's receiver reports its death
                self._channels[rank].send_pickled(payload)

    def _receive(self, rank: int) -> None:
        with contextlib.closing(self._channels[rank]) as channel:
            try:
                while not isinstance(message := channel.receive(), Raised):
                    self._listener.on_message(rank, message)
            except EOFError:
                self._end(self._death(rank))
            else:
                self._end(self._blame(rank, message.error))

    def _blame(self, rank: int, error: ShardwiseError | str) -> ShardwiseError:
        if isinstance(error, RankFailed) and not self._is_whole:
            self._ended.wait(2)  # it has lost another host's rank, whose own host knows why
        if isinstance(error, ShardwiseError):
            return error
        # Collectives raise in the survivors when a rank dies: let the death come first.
        self._ended.wait(0.1 if self._is_whole else 1)
        return RankFailed(rank, f"raised {error}")

    def _death(self, rank: int) -> RankFailed:
        try:
            status = self._processes[rank].wait(1)
        except subprocess.TimeoutExpired:
            return RankFailed(rank, "closed its connection.")
        if status >= 0:
            return RankFailed(rank, f"exited with status {status}.")
        name = next((each.name for each in signal.Signals if each == -status), "a signal")
        cause = f"was killed by {name} (signal {-status})"
        if -status == signal.SIGKILL and self._host.out_of_memory_kills() > self._earlier_kills:
            size = "the micro-batch size" if self._role.runs_users_program else "kv_cache_tokens"
            cause += f" because the system ran out of memory. Lower {size} or use a 16-bit dtype"
        return RankFailed(rank, cause + ".")

    def _kill(self) -> None:
        for process in self._processes.values():
            process.kill()

    def _clear_up(self) -> None:
        for channel in self._channels.values():
            channel.shut_down()
        if self._processes:
            self.shared_state.release()
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):  # blocked in the kernel, as on a dead mount
                process.wait(10)


def ranks_of(
    pids: Sequence[int], ready: Mapping[int, Ready], devices: Sequence[str], hosts: Sequence[str] = ()
) -> list[Rank]:
    """XLA devices share one process, and hold equal parts."""
    processes = [rank % len(pids) for rank in range(len(devices))]
    return [
        Rank(pids[process], device, ready[process].weight_bytes, ready[process].cache_bytes, host)
        for process, device, host in zip(processes, devices, hosts or itertools.repeat("localhost"), strict=False)
    ]
