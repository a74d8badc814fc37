"""Messages of any size between neighbouring stages, through host memory."""

import contextlib
import threading
from typing import Any

from shardwise.distributed.axis_group import AxisGroup
from shardwise.distributed.channel import Channel, pickled, why_lost
from shardwise.errors import RankFailed


class Neighbours:
    """`step` is 1 for the next stage, and -1 for the one before."""

    def __init__(self, stages: AxisGroup) -> None:
        self._stages, self.group = stages, stages.torch_group("cpu")  # for torch's schedule
        self._channels = stages.neighbours
        self._on_their_way: dict[int, threading.Thread] = {}

    def send(self, step: int, message: object) -> None:
        """It waits only until the message before this one has left."""
        self._wait(step)
        arguments = self._channels[step], pickled(message)
        self._on_their_way[step] = threading.Thread(target=_send, args=arguments, name="shardwise", daemon=True)
        self._on_their_way[step].start()

    def receive(self, step: int) -> Any:
        try:
            return self._channels[step].receive()
        except EOFError as error:
            rank = self._stages.ranks[self._stages.index + step]
            raise RankFailed(rank, f"was lost: {why_lost(error)}.") from None

    def flush(self) -> None:
        for step in list(self._on_their_way):
            self._wait(step)

    def _wait(self, step: int) -> None:
        if sender := self._on_their_way.pop(step, None):
            sender.join()


def _send(channel: Channel, payload: bytes) -> None:
    with contextlib.suppress(OSError):  # the next receive or collective reports the loss
        channel.send_pickled(payload)
