"""Collecting the warnings of work that a later opening skips, so that it can repeat them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WarningLog(logging.Handler):
    """Those of shardwise and transformers, from the thread that made it."""

    def __init__(self) -> None:
        super().__init__()
        self._thread, self.messages = threading.get_ident(), list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and record.levelno >= logging.WARNING:
            self.messages.append(record.getMessage())

    @contextmanager
    def recording(self) -> Iterator[None]:
        ours, theirs = map(logging.getLogger, ("shardwise", "transformers"))
        ours.addFilter(self._pass_on)  # with a handler, Python would no longer print them
        theirs.addHandler(self)
        try:
            yield
        finally:
            ours.removeFilter(self._pass_on)
            theirs.removeHandler(self)

    def _pass_on(self, record: logging.LogRecord) -> bool:
        self.emit(record)
        return True
