"""Collectives over gloo, for torchrun and for installs without the native module."""

import socket
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

distributed: Any = torch.distributed
FOREVER = timedelta(days=3650)  # idle ranks wait in a collective; the caller holds the deadline


def open_store(rank: int, ranks: int, listener: int, is_served: bool = False) -> Any:
    """On the loopback socket that the ranks inherited. Rank 0 serves it, unless it does so already."""
    with socket.fromfd(listener, socket.AF_INET, socket.SOCK_STREAM) as copy:
        host, port = copy.getsockname()
    serves = rank == 0 and not is_served
    return distributed.TCPStore(host, port, ranks, serves, FOREVER, master_listen_fd=listener if serves else None)


class GlooGroup:
    def __init__(self, process_group: Any, heartbeat: NDArray[np.uint64]) -> None:
        self._group, self._ranks, self._heartbeat = process_group, process_group.size(), heartbeat
        self.seconds = 0.0

    @classmethod
    def on_loopback(cls, rank: int, ranks: int, store: Any, heartbeat: NDArray[np.uint64]) -> "GlooGroup":
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = FOREVER
        return cls(distributed.ProcessGroupGloo(store, rank, ranks, options), heartbeat)

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        self._heartbeat += 1
        self._wait_for(self._group.allreduce([torch.from_numpy(values)]))

    def all_gather(self, message: bytes, /) -> list[bytes]:
        self._heartbeat += 1
        sizes = [int(size) for size in self._gather(torch.tensor([len(message)]))]
        padded = torch.frombuffer(bytearray(message.ljust(max(sizes) + 1)), dtype=torch.uint8)
        return [part[:size].numpy().tobytes() for part, size in zip(self._gather(padded), sizes, strict=True)]

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._ranks)]
        self._wait_for(self._group.allgather([parts], [tensor]))
        return parts

    def _wait_for(self, work: Any) -> None:
        started = time.perf_counter()
        work.wait()
        self.seconds += time.perf_counter() - started
