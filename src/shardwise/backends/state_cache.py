"""What every backend's recurrent state has: slots, which are read and written whole."""

from abc import ABC, abstractmethod

from shardwise.tensors.dtypes import Array


class StateCache(ABC):
    """One rank's states of one operation, in float32. A slot that was never written may hold anything."""

    def __init__(self, slots: int, shape: tuple[int, ...]) -> None:
        self.slots, self.shape = slots, shape

    @abstractmethod
    def read(self, slot: int) -> Array:
        """A copy."""

    @abstractmethod
    def write(self, slot: int, values: Array) -> None:
        """Takes what any backend's `read` gave."""
