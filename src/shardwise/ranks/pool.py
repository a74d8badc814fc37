"""The caller's side of the ranks: starting them, carrying their messages, and noticing when one fails."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from shardwise import native
from shardwise.errors import Closed, LinksFailed, RankFailed, ShardwiseError
from shardwise.ranks import system
from shardwise.ranks.board import Board
from shardwise.ranks.channel import Channel
from shardwise.ranks.host import Host
from shardwise.ranks.member import Raised

_POLL_SECONDS = 0.2
LEAST_LOAD_TIMEOUT = 60  # a rank shows no progress while it imports
KEPT_BYTES = 1 << 29  # of memory that the last call used and the next one may


@dataclass(frozen=True)
class Rank:
    pid: int
    device: str
    weight_bytes: int


@dataclass(frozen=True)
class Role:
    module: str  # of shardwise.worker
    exchange: int = -1  # a shared file for the ranks to inherit
    runs_users_program: bool = False  # which prints, and may use torch.distributed
    links_gpus: bool = False  # NCCL meets at a store
    keeps_freed_memory: bool = False  # new pages for each call's large tensors can cost more than computing them


class Listener(Protocol):
    """Called from the pool's threads."""

    def on_message(self, rank: int, message: Any) -> None: ...

    def on_end(self, error: ShardwiseError) -> None: ...

    def timeout(self) -> float | None:
        """How long the ranks may stand still, or None while they have no work."""


class RankPool:
    """Sockets are used only by the pool's own threads, so Ctrl-C in the caller cannot cut a message in two."""

    def __init__(self, role: Role, ranks: int, listener: Listener) -> None:
        self._role, self._listener = role, listener
        self._owner = os.getpid()
        self._host = Host()
        self._earlier_kills = self._host.out_of_memory_kills()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._outbox: queue.SimpleQueue[tuple[Sequence[int], object] | None] = queue.SimpleQueue()
        self._ending, self._ended = threading.RLock(), threading.Event()
        try:
            self._start(ranks)
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def send(self, rank: int, message: object) -> None:
        self._outbox.put(([rank], message))

    def send_to_all(self, message: object) -> None:
        """In one step, so that Ctrl-C cannot leave some ranks without it."""
        self._outbox.put((range(len(self._channels)), message))

    def check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise ShardwiseError("This model belongs to the process that loaded it. Load another after a fork.")

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._end(Closed("The model is closed."))

    def fail(self, rank: int, cause: str) -> None:
        self._end(RankFailed(rank, cause))

    def _start(self, ranks: int) -> None:
        board_bytes = Board.size(ranks, native.module().SharedGroup.bytes_needed(ranks) if native.is_built() else 0)
        with contextlib.ExitStack() as inherited:
            try:
                board = system.create_shared_file(board_bytes)
            except OSError as error:
                raise ShardwiseError(
                    f"The ranks need {board_bytes:,} bytes of shared memory, and only "
                    f"{self._host.free_memory()[0]:,} bytes of memory are free or its device is full: {error}"
                ) from error
            inherited.callback(os.close, board)
            self.board = Board(board, ranks)
            rendezvous = -1
            if self._role.runs_users_program or self._role.links_gpus or not native.is_built():
                rendezvous = inherited.enter_context(socket.create_server(("127.0.0.1", 0))).fileno()
            for rank in range(ranks):
                ours, theirs = socket.socketpair()
                self._channels.append(Channel(ours))
                with theirs:
                    self._spawn(rank, ranks, [theirs.fileno(), board, rendezvous, self._role.exchange])
        receivers: list[Callable[[], None]] = [partial(self._receive, rank) for rank in range(ranks)]
        for job in [*receivers, self._send_all, self._watch]:
            threading.Thread(target=self._guarded, args=(job,), name="shardwise", daemon=True).start()

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # such as MemoryError: without this thread, calls would wait in vain
            self._end(ShardwiseError(f"Talking to the ranks failed, so the model was closed: {error!r}"))

    def _spawn(self, rank: int, ranks: int, descriptors: list[int]) -> None:
        arguments = map(str, [rank, ranks, self._owner, *descriptors])
        self._processes.append(
            subprocess.Popen(
                [sys.executable, "-P", "-m", "shardwise.worker", self._role.module, *arguments],
                pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
                stdin=subprocess.DEVNULL,
                stdout=None if self._role.runs_users_program else subprocess.DEVNULL,
                env=_rank_environment(self._role),
                start_new_session=True,  # the terminal's Ctrl-C is for the caller alone
            )
        )

    def _send_all(self) -> None:
        while (item := self._outbox.get()) is not None:
            for rank in item[0]:
                with contextlib.suppress(OSError):  # the rank's receiver reports its death
                    self._channels[rank].send(item[1])
            del item

    def _receive(self, rank: int) -> None:
        with contextlib.closing(self._channels[rank]) as channel:
            try:
                while not isinstance(message := channel.receive(), Raised):
                    self._listener.on_message(rank, message)
            except EOFError:
                self._end(self._death(rank))
            else:
                self._end(self._blame(rank, message.error))

    def _watch(self) -> None:
        # Counts polls, not clock time, so that suspending the caller is no fault of the ranks.
        progress, stalled = -1, 0.0
        while not self._ended.wait(_POLL_SECONDS):
            previous, progress = progress, self.board.progress()
            timeout = LinksFailed.DEADLINE if self.board.linking.any() else self._listener.timeout()
            if timeout is None or progress != previous:
                stalled = 0
            elif (stalled := stalled + _POLL_SECONDS) > timeout:
                cause = f"is stuck: no progress within the timeout of {timeout:g} seconds."
                self._end(RankFailed(self.board.slowest_rank(), cause))

    def _blame(self, rank: int, error: ShardwiseError | str) -> ShardwiseError:
        if isinstance(error, ShardwiseError):
            return error
        self._ended.wait(0.1)  # gloo raises in the survivors when a rank dies: let the death come first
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
            cause += " because the system ran out of memory. Lower kv_cache_tokens or use a 16-bit dtype"
        return RankFailed(rank, cause + ".")

    def _end(self, error: ShardwiseError) -> None:
        """The first reason wins. Ranks hold nothing that needs an orderly exit."""
        with self._ending:
            if self._ended.is_set():
                return
            self._ended.set()
            if self._processes and self.board.linking.any() and not isinstance(error, Closed):
                error = LinksFailed(str(error))
            for process in self._processes:
                process.kill()
            self._listener.on_end(error)
            self._outbox.put(None)
            for channel in self._channels:
                channel.shut_down()
            if self._processes:
                self.board.release()
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):  # blocked in the kernel, as on a dead mount
                    process.wait(10)


def _rank_environment(role: Role) -> Mapping[str, str]:
    allocator = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(KEPT_BYTES)} if role.keeps_freed_memory else {}
    return {
        **allocator,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),  # the caller's packages, however found
        "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for every core
    }
