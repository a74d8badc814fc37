"""Progress on standard error: one line that changes on a terminal, and a line now and then in a log."""

import sys
import time


class StatusLine:
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._shown = time.monotonic()
        self._is_open = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._shown > (0.2 if self._on_terminal else 10)

    def show(self, text: str) -> None:
        self._shown, self._is_open = time.monotonic(), self._on_terminal
        print(f"\r\x1b[K{text}" if self._on_terminal else f"{text}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Leaves the last text on the screen, so that other output starts on a line of its own."""
        if self._is_open:
            self._is_open = False
            print(file=sys.stderr, flush=True)
