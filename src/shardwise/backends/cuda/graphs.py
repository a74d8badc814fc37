"""Work that is launched the first time, captured the second, and replayed from then on."""

from collections.abc import Callable, Hashable
from typing import Any

from shardwise.backends.cuda.device import Capture

Work = Callable[[], Any]
Check = Callable[[Work], tuple[Any, bool]]  # runs work for the first time, and says whether a graph can repeat it


def unchecked(work: Work) -> tuple[Any, bool]:
    return work(), True


class Graphs:
    """The first run compiles the kernels and makes what outlasts a step, neither of which belongs in a capture."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._is_static: dict[Hashable, bool] = {}
        self.replays: dict[Hashable, Work] = {}

    def run(self, key: Hashable, work: Work, check: Check = unchecked) -> Any:
        if key not in self._is_static:
            results, self._is_static[key] = check(work)
            return results
        self.capture(key, work)
        return self.replays.get(key, work)()

    def capture(self, key: Hashable, work: Work) -> None:
        """Work that has run once. Capturing runs nothing."""
        if key not in self.replays and self._is_static[key]:
            self.replays[key] = self._capture(work)
