"""A batch's progress on standard error: one line that changes on a terminal, and a line now and then in a log."""

import sys
import time
from datetime import timedelta


class Progress:
    def __init__(self, total: int | None) -> None:
        self.done = self.failed = 0
        self._total, self._done_here, self._tokens = total, 0, 0
        self._on_terminal = sys.stderr.isatty()
        self._started = self._shown = time.monotonic()

    def add_former(self, failed: bool) -> None:
        self.done += 1
        self.failed += failed

    def add(self, failed: bool, tokens: int) -> None:
        self.add_former(failed)
        self._done_here += 1
        self._tokens += tokens
        if time.monotonic() - self._shown > (0.2 if self._on_terminal else 10):
            self.show(last=False)

    def show(self, last: bool) -> None:
        self._shown = time.monotonic()
        seconds, of_total = self._shown - self._started, "" if self._total is None else f" of {self._total:,}"
        parts = [f"{self.done:,}{of_total} lines", f"{self.failed:,} failed"]
        if self._done_here:
            parts.append(f"{self._tokens / seconds:,.0f} tokens/s")
            if self._total and self._total > self.done and not last:
                parts.append(f"{timedelta(seconds=round(seconds / self._done_here * (self._total - self.done)))} left")
        erase, end = ("\r\x1b[K", "\n" * last) if self._on_terminal else ("", "\n")
        print(erase + ", ".join(parts), end=end, file=sys.stderr, flush=True)
