"""The links of a stage's first rank: from the stage before, and to the next. The last stage's next is the first."""

import queue
import threading
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Link(Protocol):
    def send(self, message: object) -> None: ...

    def receive(self) -> Any: ...


class Ring:
    """A thread takes in whatever comes, so that no sender waits for a stage that is computing."""

    def __init__(self, inward: Link, outward: Link, passed: NDArray[np.uint64]) -> None:
        self._outward, self._passed = outward, passed
        self._arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(inward,), daemon=True).start()

    def send(self, message: object) -> None:
        self._outward.send(message)
        self._passed += 1

    def receive(self) -> Any:
        if isinstance(message := self._arrived.get(), Exception):
            raise ConnectionError("The link from the stage before is broken.") from message
        return message

    def _listen(self, inward: Link) -> None:
        try:
            while True:
                self._arrived.put(inward.receive())
        except Exception as error:
            self._arrived.put(error)
