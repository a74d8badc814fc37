"""Decoding that the caller drives: rounds of short requests, each of which extends one of the round before."""

from collections.abc import Callable
from dataclasses import replace

from shardwise.protocol.messages import Evicted, Request, Update


class Round:
    """Requests that end after one step. A prompt's vectors are sent again only if the cache has lost them."""

    def __init__(self, new_id: Callable[[], int], requests: list[Request]) -> None:
        self._new_id = new_id
        self.unanswered = {request.id: (place, request) for place, request in enumerate(requests)}
        self.requests = list(map(_without_vectors, requests))

    def retry(self, update: Update) -> Request | None:
        """What to submit in place of a request that came too late for its vectors."""
        if not isinstance(update.error, Evicted) or update.id not in self.unanswered:
            return None
        place, request = self.unanswered.pop(update.id)
        again = replace(request, id=self._new_id())
        self.unanswered[again.id] = place, again
        return again

    def place_of(self, update: Update) -> int:
        """Counts its request as answered."""
        return self.unanswered.pop(update.id)[0]


def _without_vectors(request: Request) -> Request:
    if request.embedded is None or len(request.prompt) == request.embedded.count:
        return request
    return replace(request, embedded=replace(request.embedded, vectors=None))
