"""Which replica a request goes to."""

from collections.abc import Sequence

from shardwise.engine.messages import Request

_REMEMBERED = 1 << 16
_OPENING_TOKENS = 256


class Router:
    """The least busy one, and of those, one that may have the prompt's start. It needs no lock: a race costs speed."""

    def __init__(self, replicas: int) -> None:
        self._homes = [0] * (_REMEMBERED if replicas > 1 else 0)  # by a text's hash: the replica that last ran it

    def choose(self, request: Request, busy: Sequence[int]) -> int:
        if not self._homes:
            return 0
        prompt = request.prompt
        if request.is_continued:  # a beam extends one of the round before, wherever that ran
            known, own = _slot(request, prompt[:-1]), _slot(request, prompt)
        else:
            known = own = _slot(request, prompt[:_OPENING_TOKENS])
        chosen = home = self._homes[known] - 1
        if home < 0 or not request.is_continued:
            chosen = min(range(len(busy)), key=lambda replica: (busy[replica], replica != home))
        self._homes[own] = chosen + 1
        return chosen


def _slot(request: Request, tokens: Sequence[int]) -> int:
    return hash((request.embedded.digest if request.embedded else 0, *tokens)) % _REMEMBERED
