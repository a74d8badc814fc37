"""Threads as ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace


class Meeting:
    """Gives each thread a Group. They run in turns, as Triton's interpreter needs."""

    def __init__(self, ranks):
        self._turn, self._barrier, self._parts = threading.Lock(), threading.Barrier(ranks), [None] * ranks

    def _all_reduce(self, rank, values):
        self._parts[rank] = values.copy()
        self._turn.release()
        try:
            self._barrier.wait(60)
            values[:] = sum(self._parts)
            self._barrier.wait(60)
        finally:
            self._turn.acquire()

    def run(self, work):
        def as_rank(rank):
            with self._turn:
                try:
                    return work(rank, SimpleNamespace(all_reduce=partial(self._all_reduce, rank)))
                except BaseException:
                    self._barrier.abort()
                    raise

        with ThreadPoolExecutor(len(self._parts)) as pool:
            futures = [pool.submit(as_rank, rank) for rank in range(len(self._parts))]
        futures_by_blame = sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
        return [each.result() for each in futures_by_blame]
