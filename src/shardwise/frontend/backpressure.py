"""Pausing a call whose results nobody reads."""

from typing import Protocol

from shardwise.frontend.engine_client import EngineClient, Letter, Mailbox
from shardwise.protocol.messages import Pause

MOST_UNREAD = 1024  # updates; a stream's have one token each


class Letters(Mailbox, Protocol):
    def qsize(self) -> int: ...


class Throttle:
    """A call's mailbox. Like the client it takes no locks."""

    def __init__(self, client: EngineClient, call: int, letters: Letters) -> None:
        self._client, self._call, self._letters = client, call, letters
        self.is_paused = False

    def put(self, letter: Letter) -> None:
        self._letters.put(letter)
        # At each multiple, in case the reader's resuming has overtaken the last pause.
        if (unread := self._letters.qsize()) and not unread % MOST_UNREAD:
            self._client.tell_replicas(Pause(self._call, True))
            self.is_paused = True
            self._letters.put(None)  # so that the reader looks again, even if it has just taken the rest

    def on_read(self) -> None:
        if self.is_paused and self._letters.qsize() < MOST_UNREAD // 2:
            self.is_paused = False
            self._client.tell_replicas(Pause(self._call, False))
