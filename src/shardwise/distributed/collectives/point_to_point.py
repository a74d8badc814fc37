"""Messages of any size between neighbouring stages, through host memory."""

import pickle
from typing import Any

import torch

from shardwise.distributed.axis_group import AxisGroup
from shardwise.distributed.collectives.gloo import distributed

_TAG = 1  # torch's schedule uses the same group, with 0


class Neighbours:
    """`step` is 1 for the next stage, and -1 for the one before."""

    def __init__(self, stages: AxisGroup) -> None:
        self._stages, self.group = stages, stages.torch_group("cpu")
        self._on_their_way: dict[int, list[Any]] = {}

    def send(self, step: int, message: object) -> None:
        """It waits only until the message before this one has been taken."""
        self._wait(step)
        data = torch.frombuffer(bytearray(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)), dtype=torch.uint8)
        parts = torch.tensor([len(data)], device="cpu"), data
        self._on_their_way[step] = [distributed.isend(each, self._rank(step), self.group, _TAG) for each in parts]

    def receive(self, step: int) -> Any:
        distributed.recv(size := torch.tensor([0], device="cpu"), self._rank(step), self.group, _TAG)
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        distributed.recv(data, self._rank(step), self.group, _TAG)
        return pickle.loads(data.numpy().data)

    def flush(self) -> None:
        for step in list(self._on_their_way):
            self._wait(step)

    def _wait(self, step: int) -> None:
        for work in self._on_their_way.pop(step, []):
            work.wait()

    def _rank(self, step: int) -> int:
        return self._stages.ranks[self._stages.index + step]
