"""Summing tensors that lie on the ranks' devices."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardwise.distributed.collectives import tensors
from shardwise.distributed.collectives.process_group import ProcessGroup


class Communicator(Protocol):
    capturable: bool  # in a CUDA graph

    def all_reduce(self, partial: Tensor, /) -> Tensor:
        """The sum over the ranks, with the same bits on each. It may consume `partial`, which is contiguous."""


class Alone:
    capturable = True

    def __init__(self, heartbeat: NDArray[np.uint64] | None = None) -> None:
        self._heartbeat = np.zeros(1, np.uint64) if heartbeat is None else heartbeat

    def all_reduce(self, partial: Tensor, /) -> Tensor:
        self._heartbeat += 1  # a step that compiles its kernels is slow, but not stuck
        return partial


class ThroughHost:
    capturable = False

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def all_reduce(self, partial: Tensor, /) -> Tensor:
        return tensors.all_reduce(self._group, partial)
