"""What lasts from step to step, and copying to the device without waiting for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwise.distributed.collectives.communicator import Communicator
from shardwise.tensors.dtypes import Array

Made = TypeVar("Made")


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """CUDA has read pageable memory by the time it returns. Other devices may not have, so the host waits there."""
    return torch.from_numpy(np.array(values, dtype)).to(device, non_blocking=device.type == "cuda")


@cache
def most_items(device: torch.device) -> int:
    """In a temporary tensor. A CPU is fastest within its caches, and a GPU with few calls.

    A few such tensors of float32 fit in what `memory_fraction` leaves free by default.
    """
    if device.type == "cuda":
        return min(1 << 26, int(torch.cuda.get_device_properties(device).total_memory) // 512)
    return 1 << 20 if device.type == "cpu" else 1 << 24


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As `to`, which takes microseconds even if it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """A single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


@dataclass
class Workspace:
    device: torch.device
    dtype: torch.dtype  # the model's
    communicator: Communicator
    _made: dict[int, tuple[object, Any]] = field(default_factory=dict)

    def once(self, make: Callable[[Any], Made], part: object) -> Made:
        """Of a part of the decoder."""
        if id(part) not in self._made:
            self._made[id(part)] = part, make(part)
        made: Made = self._made[id(part)][1]
        return made

    def floats(self, values: Array | Sequence[float]) -> Tensor:
        """One of the decoder's vectors, which is copied to the device only once."""
        return self.once(self._floats, values)

    def _floats(self, values: Array | Sequence[float]) -> Tensor:
        return upload(values, self.device, np.float32)
