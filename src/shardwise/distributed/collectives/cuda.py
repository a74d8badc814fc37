"""The calls of the collectives that only a GPU can make. Tests put stand-ins in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.distributed.collectives.gloo import FOREVER, distributed


def use_device(device: str) -> torch.device:
    """Makes it the current one, with its context."""
    torch.cuda.set_device(device)
    torch.cuda.synchronize()
    return torch.device(device)


def identity_of(device: str) -> str:
    """The same in every process, whichever GPUs it can see."""
    return str(torch.cuda.get_device_properties(device).uuid)


def nccl_backend(store: Any, rank: int, ranks: int) -> tuple[Any, Any]:
    """With its type."""
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = FOREVER
    return distributed.ProcessGroupNCCL(store, rank, ranks, options), distributed.ProcessGroup.BackendType.NCCL


def symmetric_buffer(size: int, device: torch.device, group_name: str) -> Tensor:
    """Bytes that every rank can read."""
    from torch.distributed import _symmetric_memory

    symmetric: Any = _symmetric_memory
    buffer: Tensor = symmetric.empty(size, dtype=torch.uint8, device=device)
    symmetric.rendezvous(buffer, group_name)
    return buffer


def symmetric_sum(staging: Tensor, partial: Tensor, group_name: str) -> Tensor:
    """One kernel copies `partial` to `staging`, waits for the other ranks, and adds theirs in rank order."""
    total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(staging, partial, "sum", group_name)
    return total


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """What replays the step from a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
