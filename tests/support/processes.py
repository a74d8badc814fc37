"""Looking at rank processes from outside."""

import re
import time
from pathlib import Path

from support.forking.client import SERVERS


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return _stat(pid)[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def cpu_ticks(pid):
    return sum(map(int, _stat(pid)[11:13]))


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def all_end(pids):
    return eventually(lambda: not any(map(is_running, pids)))


def run_in_ranks(monkeypatch, folder, code):
    """Has every Python process started from now on run `code` first. Ranks get the caller's path."""
    (folder / "hook").mkdir()
    (folder / "hook/sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(folder / "hook")
    monkeypatch.delenv(SERVERS, raising=False)  # a fork would not run it


def peak_memory(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
