"""What a rank needs from its peers."""

import os
import pickle
import random
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


class ProcessGroup(Protocol):
    @property
    def seconds(self) -> float:
        """Spent in collectives so far, waiting for the others included."""

    def all_reduce(self, values: NDArray[np.float32], /) -> None:
        """Replaces contiguous float32 values by their sum over the ranks. Every rank gets the same bits."""

    def all_gather(self, message: bytes, /) -> list[bytes]:
        """Every rank's message, in rank order."""

    def broadcast(self, message: bytes, /) -> bytes:
        """The first rank's message. It travels once to each host, and that rank may not wait for it to arrive."""


def has_launcher() -> bool:
    """Whether torchrun, `launch` or the like started this process as one of its ranks."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def gather(group: ProcessGroup, value: T) -> list[T]:
    return list(map(pickle.loads, group.all_gather(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))))


def share_other_generators(group: ProcessGroup) -> None:
    """Gives every rank the first one's state of Python's and NumPy's generators, which some modules draw from."""
    python_state, numpy_state = gather(group, (random.getstate(), np.random.get_state()))[0]
    random.setstate(python_state)
    np.random.set_state(numpy_state)
