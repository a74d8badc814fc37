"""The slots of one recurrent operation (see `State` in csrc/program.h)."""

import math

import numpy as np

from shardwise import system
from shardwise.backends.cpu.weight_layout import padded
from shardwise.backends.state_cache import StateCache
from shardwise.tensors.dtypes import Array

_HUGE_FROM_BYTES = 1 << 18  # of a slot


class CpuState(StateCache):
    def __init__(self, slots: int, shape: tuple[int, ...]) -> None:
        super().__init__(slots, shape)
        floats = math.prod(shape)
        stride = padded(max(1, floats))
        # A slot takes memory only once it is used. With small pages, that first use would slow a step down.
        memory = system.private_memory(4 * max(1, slots) * stride, huge_pages=4 * floats >= _HUGE_FROM_BYTES)
        self.memory = np.frombuffer(memory, np.float32, slots * stride).reshape(slots, stride)
        self.values = self.memory[:, :floats].reshape(slots, *shape)

    def read(self, slot: int) -> Array:
        return np.array(self.values[slot])

    def write(self, slot: int, values: Array) -> None:
        self.values[slot] = values
