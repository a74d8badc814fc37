"""Sharing the encoding of the data: among the ranks that torchrun started, or else among this machine's cores."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from shardwise.errors import ShardwiseError
from shardwise.system import allowed_cpus, use_linux_calls

T = TypeVar("T")
R = TypeVar("R")
_SECONDS_ALONE = 0.5  # so that a small file does not pay for the others' start
_MOST_PROCESSES = 16  # one reader cannot feed more
_helping_ranks = ContextVar[Any]("helping_ranks", default=None)
_function_of_process: Callable[[Any], Any]


def map_in_order(function: Callable[[T], R], tasks: Iterator[T], can_be_sent: bool) -> Generator[R, None, None]:
    """Like `map`, with only a few tasks in memory. `can_be_sent` says whether other ranks can unpickle `function`."""
    world, spent = _helping_ranks.get(), 0.0
    processes = min(len(allowed_cpus()), _MOST_PROCESSES) if use_linux_calls() else 1
    for task in tasks:
        if spent >= _SECONDS_ALONE and world and world.size > 1 and can_be_sent:
            yield from _on_ranks(world, function, itertools.chain([task], tasks))
        elif spent >= _SECONDS_ALONE and processes > 1:
            yield from _on_processes(processes, function, itertools.chain([task], tasks))
        else:
            began = time.monotonic()
            yield function(task)
            spent += time.monotonic() - began


def on_first_rank_with_help(function: Callable[[], T]) -> T:
    """Like `on_first_rank`, but the other ranks take their share of any `map_in_order` while they wait."""
    from shardwise.distributed.lockstep import on_every_rank
    from shardwise.distributed.rank_context import rank_context

    world = rank_context().world

    def lead() -> T:
        former = _helping_ranks.set(world)
        try:
            return function()
        finally:
            _helping_ranks.reset(former)
            world.broadcast_object(None)

    def assist() -> None:
        work = None
        while orders := world.broadcast_object(None):
            work = orders[0] or work
            _do_share(world, work, orders[1])

    return cast(T, on_every_rank(assist if world.index else lead)[0])


def _on_ranks(world: Any, function: Callable[[T], R], tasks: Iterator[T]) -> Iterator[R]:
    is_sent = False
    while batch := list(itertools.islice(tasks, world.size)):
        world.broadcast_object((None if is_sent else function, batch))
        is_sent = True
        for result in _do_share(world, function, batch)[: len(batch)]:
            if isinstance(result, ShardwiseError):
                raise result
            yield result


def _do_share(world: Any, function: Any, batch: list[Any]) -> list[Any]:
    try:
        result = function(batch[world.index]) if world.index < len(batch) else None
    except Exception as error:  # the first rank raises it, so that none is left waiting
        result = ShardwiseError(f"Rank {world.index} raised {error!r}.")
    return list(world.gather_objects(result))


def _on_processes(count: int, function: Callable[[T], R], tasks: Iterator[T]) -> Iterator[R]:
    """They are forked, since a fresh one would spend seconds importing transformers."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin_process, (function, os.getpid()))
    pending = deque[Future[R]]()
    try:
        for task in tasks:
            pending.append(pool.submit(_run_task, task))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _begin_process(function: Callable[[Any], Any], parent: int) -> None:
    def end_with_parent() -> None:  # or this would keep the lock on the output folder
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    global _function_of_process
    _function_of_process = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of its parent's threads
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _run_task(task: Any) -> Any:
    return _function_of_process(task)
