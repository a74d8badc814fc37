"""Collectives over gloo on loopback, for installs without the native module."""

import socket
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_FOREVER = timedelta(days=3650)  # idle ranks wait in a collective; the caller holds the deadline


class GlooGroup:
    def __init__(self, rank: int, ranks: int, listener: int, heartbeat: NDArray[np.uint64]) -> None:
        self._ranks, self._heartbeat = ranks, heartbeat
        with socket.fromfd(listener, socket.AF_INET, socket.SOCK_STREAM) as copy:
            host, port = copy.getsockname()
        distributed: Any = torch.distributed
        self._store = distributed.TCPStore(
            host, port, ranks, rank == 0, _FOREVER, master_listen_fd=listener if rank == 0 else None
        )
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _FOREVER
        self._group = distributed.ProcessGroupGloo(self._store, rank, ranks, options)

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        self._heartbeat += 1
        self._group.allreduce([torch.from_numpy(values)]).wait()

    def all_gather(self, message: bytes, /) -> list[bytes]:
        self._heartbeat += 1
        sizes = [int(size) for size in self._gather(torch.tensor([len(message)]))]
        padded = torch.frombuffer(bytearray(message.ljust(max(sizes) + 1)), dtype=torch.uint8)
        return [part[:size].numpy().tobytes() for part, size in zip(self._gather(padded), sizes, strict=True)]

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._ranks)]
        self._group.allgather([parts], [tensor]).wait()
        return parts
