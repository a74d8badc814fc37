"""The device: what it can do, moving arrays to it and from it, and capturing launches to replay them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.tensors.dtypes import Array

Capture = Callable[[Callable[[], Any]], Callable[[], Any]]
_SCARCE_BYTES = 1 << 30


@dataclass(frozen=True)
class CudaDevice:
    device: torch.device
    capability: int  # 90 for sm_90
    processors: int

    @staticmethod
    def of(name: str) -> "CudaDevice":
        device = torch.device(name)
        if device.type == "cpu":  # Triton's interpreter
            return CudaDevice(device, 90, 1)
        properties = torch.cuda.get_device_properties(device)
        return CudaDevice(device, 10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def is_real(self) -> bool:
        return self.device.type == "cuda"

    def is_nearly_full(self) -> bool:
        return self.is_real and _is_memory_scarce()

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """As far as Triton uses them."""
        return self.capability >= 80 and dtype != torch.float32

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def write(self, target: Tensor, values: Array) -> None:
        """Queues a copy of the bytes. PyTorch reuses a pinned buffer once its copy is done."""
        if values.size:
            pinned = torch.empty(values.nbytes, dtype=torch.uint8, pin_memory=self.is_real)
            pinned.numpy().view(values.dtype).reshape(values.shape)[...] = values
            target.view(-1).view(torch.uint8).copy_(pinned, non_blocking=True)

    def tensor(self, values: Array) -> Tensor:
        target = self.empty(*values.shape, dtype=getattr(torch, np.dtype(values.dtype).name))
        self.write(target, values)
        return target


def capture_graph(pool: Any, work: Callable[[], Any]) -> Callable[[], Any]:
    """Graphs that run one at a time may share their `pool` of working memory."""
    # `torch.cuda.graph` would wait for the device and empty the allocators' caches, which the next steps need.
    if _is_memory_scarce():
        torch.cuda.empty_cache()  # which PyTorch cannot do once it captures
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capturing_stream(torch.cuda.current_device())):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog calls CUDA meanwhile
        try:
            results = work()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def _is_memory_scarce() -> bool:
    return torch.cuda.mem_get_info()[0] < _SCARCE_BYTES


@cache
def _capturing_stream(device: int) -> Any:
    """Graphs share memory, and cuBLAS's workspace, only if they were captured on the same one."""
    return torch.cuda.Stream(device)


def pieces_of(size: int, piece: int) -> int:
    return -(-size // piece)


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
