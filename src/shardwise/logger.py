"""The warnings that users see."""

import hashlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_WAIT_FOR_FIRST_RANK = 1  # seconds
_is_quiet = ContextVar("is_quiet", default=False)
_times_warned = Counter[str]()


@contextmanager
def without_warnings() -> Iterator[None]:
    """For work that repeats what has given its warnings already. Other threads keep theirs."""
    former = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(former)


def _is_first_to_say(record: logging.LogRecord) -> bool:
    """Ranks that run one program come to the same warnings. Rank 0 prints those, and any other rank only its own."""
    distributed: Any = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return True
    text = hashlib.sha256(ascii(record.getMessage()).encode()).hexdigest()
    _times_warned[text] += 1
    key, store = f"shardwise/warning/{text}/{_times_warned[text]}", distributed.distributed_c10d._get_default_store()
    deadline = time.monotonic() + _WAIT_FOR_FIRST_RANK * bool(distributed.get_rank())
    with suppress(RuntimeError):  # the store ends with rank 0
        while time.monotonic() < deadline and not store.check([key]):
            time.sleep(0.01)
        return bool(store.add(key, 1) == 1)
    return True


_logger = logging.getLogger("shardwise")
_logger.addFilter(lambda record: not _is_quiet.get() and _is_first_to_say(record))
warn = _logger.warning
