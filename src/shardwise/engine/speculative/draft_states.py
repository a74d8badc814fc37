"""The slots of a draft model that has recurrent layers. Every rank deals them alike."""

from collections.abc import Collection, Iterable

from shardwise.backends.interface import NO_STATE, Segment
from shardwise.protocol.draft_tree import Draft


class DraftStates:
    def __init__(self, slots: int) -> None:
        self._blank = list(reversed(range(slots)))
        # By request, those that drafted longest ago first: a slot for its last token (-1) and each node with children.
        self._held: dict[int, dict[int, int]] = {}

    def __contains__(self, request: int) -> bool:
        return request in self._held

    def release(self, request: int) -> None:
        self._blank += self._held.pop(request, {}).values()

    def begin(self, request: int, accepted: int, tokens: int, draft: Draft, busy: Collection[int]) -> Segment | None:
        """For the tokens after so many of its last chain, or for all if it has no state. None if there is no room.

        Requests that are not `busy` may lose their states.
        """
        held = {-1: self._held[request].pop(accepted - 1)} if request in self else {}
        source, lacking = held.get(-1, NO_STATE), sorted({node.parent for node in draft} - held.keys())
        self.release(request)
        idle = iter([each for each in self._held if each not in busy])
        while len(self._blank) < len(lacking) and (other := next(idle, None)) is not None:
            self.release(other)
        if len(self._blank) < len(lacking):
            self._blank += held.values()
            return None
        self._held[request] = held | {parent: self._blank.pop() for parent in lacking}
        return Segment(tokens, source, self._held[request][-1])

    def segments(self, request: int, draft: Draft, nodes: Iterable[int]) -> tuple[Segment, ...]:
        held = self._held[request]
        return tuple(Segment(1, held[draft[node].parent], held[node]) for node in nodes)
