"""A batch's progress."""

import time
from datetime import timedelta

from shardwise.cli.status import StatusLine


class Progress:
    def __init__(self, total: int | None, done: int = 0, failed: int = 0) -> None:
        self.done, self.failed = done, failed
        self._total, self._done_here, self._tokens = total, 0, 0
        self._line, self._started = StatusLine(), time.monotonic()

    def add_former(self, failed: bool) -> None:
        self.done += 1
        self.failed += failed

    def add(self, failed: bool, tokens: int) -> None:
        self.add_former(failed)
        self._done_here += 1
        self._tokens += tokens
        if self._line.is_due:
            self._show(is_last=False)

    def close(self) -> None:
        self._show(is_last=True)
        self._line.close()

    def _show(self, is_last: bool) -> None:
        seconds, of_total = time.monotonic() - self._started, "" if self._total is None else f" of {self._total:,}"
        parts = [f"{self.done:,}{of_total} lines", f"{self.failed:,} failed"]
        if self._done_here:
            parts.append(f"{self._tokens / seconds:,.0f} tokens/s")
            if self._total and self._total > self.done and not is_last:
                parts.append(f"{timedelta(seconds=round(seconds / self._done_here * (self._total - self.done)))} left")
        self._line.show(", ".join(parts))
