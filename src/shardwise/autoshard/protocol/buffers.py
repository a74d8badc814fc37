"""Memory for a handle's large results. New pages for each call can cost more than computing what goes in them."""

import math
import mmap
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from shardwise import system
from shardwise.distributed.caller.spare_ranks import KEPT_BYTES

_LEAST_BYTES = 1 << 25  # malloc reuses smaller blocks by itself


class Buffers:
    """Reuses the memory of the last large tensor that the user let go of."""

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not _LEAST_BYTES <= size <= KEPT_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        memory = self._spare.pop() if self._spare else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = system.private_memory(size, huge_pages=True)
        owner = np.frombuffer(memory, np.uint8, size)  # lives as long as any view of the tensor
        weakref.finalize(owner, self._spare.append, memory)
        return torch.from_numpy(owner).view(dtype).view(shape)
