"""Running one function on every rank."""

import queue
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shardwise.autoshard.protocol.messages import LEFT_EARLY, Done
from shardwise.config import MAX_RANKS, Options
from shardwise.distributed.caller.local_pool import RankPool, Role
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import (
    CommunicatorFailed,
    InvalidArgument,
    ShardwiseError,
    check_integer,
    check_keywords,
    explained,
)
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.rank_start import on_next_route, setups_for

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    *args: Any,
    ranks: int,
    threads: int | None = None,
    devices: "str | Sequence[str | torch.device]" = "auto",
    all_reduce: Literal["auto", "nccl", "symmetric", "host"] = "auto",
    **unknown: Any,
) -> list[T]:
    """Runs `function(*args)` once on every rank, each in a new process, as torchrun would run a script.

    Inside it, `Mesh`, `shardwise.nn` and torch.distributed are ready to use. No `if __name__ == "__main__"` is needed.

    Args:
        function: What each rank runs. It is sent to them, so it may be a lambda or come from a notebook.
        *args: Its arguments, the same for every rank.
        ranks: How many processes to start.
        threads: CPU threads for each rank. By default the ranks divide the cores.
        devices: As for `LLM`. Each rank's GPU is made its current one, so "cuda" in the function means that GPU.
        all_reduce: How GPUs all-reduce, as for `LLM`.

    Returns:
        What the function returned on each rank, in the order of the ranks.

    Raises:
        RankFailed: The function raised an exception on a rank, or a rank died.
    """
    check_keywords(unknown, ["ranks", "threads", "devices", "all_reduce"])
    if not callable(function):
        raise InvalidArgument(f"launch needs a function, not {function!r}.")
    ranks = check_integer("ranks", ranks, 1, MAX_RANKS)
    options = Options(tp=ranks, threads=threads, devices=devices, all_reduce=all_reduce)
    options.device_platform.require("training")
    setups = setups_for(options, Host(), AvailableDevices.find(options, Host()).choices[0], "torch")
    while True:
        try:
            return _run(function, args, setups)
        except CommunicatorFailed as failure:  # before any rank has called the function
            setups = on_next_route(setups, failure)


def _run(function: Callable[..., T], args: tuple[Any, ...], setups: list[RankSetup]) -> list[T]:
    results = _Results()
    pool = RankPool(Role("program", runs_users_program=True), setups[0].grid, results)
    try:
        for rank, setup in enumerate(setups):
            pool.send(rank, setup)
        from shardwise.autoshard.protocol.serialization import Packer, unpack  # imports torch, while the ranks do

        with explained("The function or its arguments cannot be sent to the ranks", InvalidArgument):
            program = Packer().pack((function, args))
        pool.send_to_all((sys.path, program))
        return [unpack(done.result) for done in results.wait(pool, len(setups))]
    finally:
        pool.close()


class _Results:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[int, Done] | ShardwiseError] = queue.SimpleQueue()

    def on_message(self, rank: int, message: Done) -> None:
        self._events.put((rank, message))

    def on_end(self, error: ShardwiseError) -> None:
        self._events.put(error)

    def timeout(self, replica: range) -> None:
        """The user's code may rightly compute for hours."""

    def wait(self, pool: RankPool, ranks: int) -> list[Done]:
        done: dict[int, Done] = {}
        while len(done) < ranks:
            for rank in (rank for rank, each in done.items() if each.heartbeat < pool.shared_state.heartbeats.max()):
                pool.fail(rank, LEFT_EARLY)
            try:
                event = self._events.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(event, ShardwiseError):
                raise event
            done[event[0]] = event[1]
        return [done[rank] for rank in range(ranks)]
