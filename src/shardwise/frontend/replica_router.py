"""Which replica a request goes to."""

from collections.abc import Sequence

from shardwise.protocol.messages import Request

_REMEMBERED = 1 << 16
_START_LENGTHS = [2**power for power in range(15, 4, -1)]


class Router:
    """The least busy one, and of those, one that may have the prompt's start. It needs no lock: a race costs speed."""

    def __init__(self, replicas: int) -> None:
        # A text's hash and the replica that last ran it. A later text may take its place.
        self._homes: list[tuple[int, int] | None] = [None] * (_REMEMBERED if replicas > 1 else 0)

    def choose(self, request: Request, busy: Sequence[int]) -> int:
        if not self._homes:
            return 0
        length = len(request.prompt)
        keys = [_key(request, each) for each in _START_LENGTHS if each <= length]
        # A beam extends one of the round before, wherever that ran.
        chosen = self._home_of([_key(request, length - 1)]) if request.is_continued else None
        if chosen is None:
            home = self._home_of(keys)
            chosen = min(range(len(busy)), key=lambda replica: (busy[replica], replica != home))
        for key in [*keys, _key(request, length)] if request.is_continued else keys:
            self._homes[key % _REMEMBERED] = key, chosen
        return chosen

    def _home_of(self, keys: Sequence[int]) -> int | None:
        """By the first that is known."""
        found = ((key, self._homes[key % _REMEMBERED]) for key in keys)
        return next((entry[1] for key, entry in found if entry and entry[0] == key), None)


def _key(request: Request, length: int) -> int:
    return hash((request.embedded.digest if request.embedded else 0, request.adapter, *request.prompt[:length]))
