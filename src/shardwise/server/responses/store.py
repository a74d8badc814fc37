"""The latest responses, in memory, for `previous_response_id` and references to their items."""

import json
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from shardwise.server import limits
from shardwise.server.api_error import ApiError


class Stored(NamedTuple):
    """As JSON in ASCII, so that its size is known."""

    input: str  # the whole conversation, so that it does not depend on earlier responses staying
    response: str

    @property
    def size(self) -> int:
        return len(self.input) + len(self.response)

    @property
    def output(self) -> list[dict[str, Any]]:
        return list(json.loads(self.response)["output"])


class ResponseStore:
    """The one that was used longest ago leaves first. Any thread may use it."""

    def __init__(self) -> None:
        self._stored, self._size, self._lock = OrderedDict[str, Stored](), 0, threading.Lock()

    def put(self, key: str, stored: Stored) -> None:
        if stored.size > limits.STORED_BYTES:
            return
        with self._lock:
            self._stored[key] = stored
            self._size += stored.size
            while self._size > limits.STORED_BYTES or len(self._stored) > limits.STORED_RESPONSES:
                self._size -= self._stored.popitem(last=False)[1].size

    def get(self, key: str) -> Stored | None:
        with self._lock:
            if key in self._stored:
                self._stored.move_to_end(key)
            return self._stored.get(key)

    def remove(self, key: str) -> Stored | None:
        with self._lock:
            if stored := self._stored.pop(key, None):
                self._size -= stored.size
            return stored


def not_stored(status: int, what: str, param: str | None = None, code: str | None = None) -> ApiError:
    reason = "The server keeps only its latest responses, until it stops, and none with store set to false."
    return ApiError(status, f"{what} was not found. {reason}", param, code)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].rpartition("_")[0]
