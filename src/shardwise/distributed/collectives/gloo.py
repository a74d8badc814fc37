"""Collectives over gloo, for torchrun and for installs without the native module."""

import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

distributed: Any = torch.distributed
FOREVER = timedelta(days=3650)  # idle ranks wait in a collective; the caller holds the deadline


def open_store(address: tuple[str, int], listener: int | None) -> Any:
    """The rank that gives the listening socket serves it."""
    serves = listener is not None
    return distributed.TCPStore(*address, None, serves, FOREVER, wait_for_workers=False, master_listen_fd=listener)


def process_group(store: Any, rank: int, ranks: int, address: str) -> Any:
    """It listens on that address alone."""
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = FOREVER
    return gloo(store, rank, ranks, options)


class GlooGroup:
    def __init__(self, process_group: Any, heartbeat: NDArray[np.uint64]) -> None:
        self._group, self._ranks, self._heartbeat = process_group, process_group.size(), heartbeat
        self.seconds = 0.0

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        self._heartbeat += 1
        self._wait_for(self._group.allreduce([torch.from_numpy(values)]))

    def all_gather(self, message: bytes, /) -> list[bytes]:
        self._heartbeat += 1
        sizes = [int(size) for size in self._gather(torch.tensor([len(message)]))]
        padded = torch.frombuffer(bytearray(message.ljust(max(sizes) + 1)), dtype=torch.uint8)
        return [part[:size].numpy().tobytes() for part, size in zip(self._gather(padded), sizes, strict=True)]

    def broadcast(self, message: bytes, /) -> bytes:
        return self.all_gather(b"" if self._group.rank() else message)[0]

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._ranks)]
        self._wait_for(self._group.allgather([parts], [tensor]))
        return parts

    def _wait_for(self, work: Any) -> None:
        started = time.perf_counter()
        work.wait()
        self.seconds += time.perf_counter() - started
