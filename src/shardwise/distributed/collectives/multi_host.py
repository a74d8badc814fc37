"""Collectives of ranks on several hosts. Each host's first rank speaks for the others."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shardwise.distributed.collectives.process_group import ProcessGroup

if TYPE_CHECKING:
    from shardwise.distributed.collectives.gloo import GlooGroup


class AcrossHosts:
    def __init__(self, local: ProcessGroup, speakers: "GlooGroup | None", heartbeat: NDArray[np.uint64]) -> None:
        """Only a host's first rank has `speakers`. The heartbeat counts phases, which are the same on every rank."""
        self._local, self._speakers, self._heartbeat = local, speakers, heartbeat
        self.seconds = 0.0

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        with self._phase():
            self._local.all_reduce(values)
        with self._phase():
            if self._speakers and values.size:
                self._speakers.sum_in_order(values)
            else:
                values.fill(0)
        with self._phase():
            self._local.all_reduce(values)

    def all_gather(self, message: bytes, /) -> list[bytes]:
        with self._phase():
            own = self._local.all_gather(message)
        with self._phase():
            by_host = pickle.dumps(self._speakers.all_gather(pickle.dumps(own))) if self._speakers else b""
        with self._phase():
            by_host = self._local.all_gather(by_host)[0]
        return [each for host in pickle.loads(by_host) for each in pickle.loads(host)]

    @contextmanager
    def _phase(self) -> Iterator[None]:
        self._heartbeat += 1
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
