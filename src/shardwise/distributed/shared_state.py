"""The memory that the caller and its ranks share: progress counters, then room for the collectives."""

import mmap
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BYTES_PER_RANK = 128  # so that no two ranks write to one cache line


class Checking(IntEnum):
    """What a rank on a GPU is trying out. A failure is put down to that."""

    NOTHING = 0
    GRAPHS = 1
    KERNELS = 2


class SharedState:
    """It has a place for every rank, also for those of other hosts."""

    def __init__(self, descriptor: int, ranks: int) -> None:
        """A descriptor of -1 gives counters for this process alone."""
        size = self.counter_bytes(ranks)
        memory = np.frombuffer(mmap.mmap(descriptor, 0 if descriptor >= 0 else size), np.uint8)
        self._set_counters(memory[:size].view(np.uint64).reshape(ranks, -1))
        self.collectives: NDArray[np.uint8] = memory[size:]

    def _set_counters(self, counters: "NDArray[np.uint64]") -> None:
        self._all, self.counters = counters, counters[:, :6]
        self.heartbeats: NDArray[np.uint64] = counters[:, 0]  # collectives entered
        self.loaded: NDArray[np.uint64] = counters[:, 1]  # parameters read
        self.connecting: NDArray[np.uint64] = counters[:, 2]  # 1 while a rank opens and checks its communicator
        self.passed: NDArray[np.uint64] = counters[:, 3]  # by a stage's first rank: 1 once loaded, and 1 for each order
        self.checking: NDArray[np.uint64] = counters[:, 4]  # a value of Checking
        self.compiled: NDArray[np.uint64] = counters[:, 5]  # GPU kernels
        self.saving: NDArray[np.uint64] = counters[:, 6]  # counts up while a rank writes to the disk cache, or else 0
        self.closing: NDArray[np.uint64] = counters[:, 7]  # 1 once the caller waits for that

    @staticmethod
    def counter_bytes(ranks: int) -> int:
        return ranks * _BYTES_PER_RANK

    def release(self) -> None:
        """Lets go of the mapping, while other threads may still look at the counters."""
        self._set_counters(self._all.copy())
        del self.collectives

    def progress(self, replica: range) -> int:
        return int(self.counters[replica].sum())

    def slowest_rank(self, replica: range, tp: int) -> int:
        """Later stages wait for the first that is behind. Its ranks enter the same collectives, and wait likewise."""
        if self.checking[replica].any():
            return replica.start + int(self.checking[replica].argmax())
        first = replica.start + tp * int(self.passed[replica[::tp]].argmin())
        return first + int(self.heartbeats[first : first + tp].argmin())
