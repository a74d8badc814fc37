"""Giving each parallel test process a core of its own.

Ranks and OpenMP threads spin while they wait, which starves a peer whose core another test is using. On one core they
sleep instead.
"""

import contextlib
import os

_ALL = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def take_own_cores():
    if _ALL and 1 < (workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))) <= len(_ALL):
        os.sched_setaffinity(0, _ALL[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % workers :: workers])


@contextlib.contextmanager
def all_cores():
    with contextlib.ExitStack() as stack:
        if _ALL:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, _ALL)
        yield
