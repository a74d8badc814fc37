"""The memory that the caller and its ranks share: progress counters, then room for the collectives."""

import mmap
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BYTES_PER_RANK = 128  # so that no two ranks write to one cache line


class Board:
    def __init__(self, descriptor: int, ranks: int) -> None:
        memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        counters = memory[: self.size(ranks, 0)].view(np.uint64).reshape(ranks, -1)
        self.heartbeats: NDArray[np.uint64] = counters[:, 0]  # collectives entered
        self.loaded: NDArray[np.uint64] = counters[:, 1]  # parameters read
        self.linking: NDArray[np.uint64] = counters[:, 2]  # 1 while a rank opens and checks its links
        self.collectives: NDArray[np.uint8] = memory[self.size(ranks, 0) :]

    @staticmethod
    def size(ranks: int, collective_bytes: int) -> int:
        return ranks * _BYTES_PER_RANK + collective_bytes

    def release(self) -> None:
        """Lets go of the mapping, while other threads may still look at the counters."""
        self.heartbeats, self.loaded, self.linking = self.heartbeats.copy(), self.loaded.copy(), self.linking.copy()
        del self.collectives

    def progress(self) -> int:
        return int(self.heartbeats.sum() + self.loaded.sum() + self.linking.sum())

    def slowest_rank(self) -> int:
        """Every rank enters the same collectives, so the others are waiting for the one furthest behind."""
        return int(self.heartbeats.argmin())
