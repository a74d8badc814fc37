"""Access to the C++ module, which an install without a compiler lacks."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwise import system
from shardwise.errors import check_choice

BUILD_ADVICE = (
    "Install a C++17 compiler (g++ or clang++) and Python's headers, "
    "then run pip install --force-reinstall --no-deps --no-cache-dir . in your clone of shardwise."
)


def is_built() -> bool:
    return find_spec("shardwise._native") is not None


def sources_digest() -> str:
    """Of the C++ that the module was built from. The module's own bytes differ between compilers and processors."""
    spec = find_spec("shardwise._native")
    if spec is None or spec.origin is None:
        return "none"
    record = Path(spec.origin).with_name("_native.sha256")
    return record.read_text()[:8] if record.exists() else "unknown"


def module() -> Any:
    return import_module("shardwise._native")


def wait_style(spin: bool) -> Any:
    """How threads and ranks wait for each other. Spinning first is faster, unless they share cores."""
    return module().WaitStyle(spin=spin, futex=system.use_linux_calls())


def instruction_set() -> str:
    """The fastest that this processor runs, unless SHARDWISE_ISA names another."""
    forced = os.environ.get("SHARDWISE_ISA", "")
    if forced in module().instruction_sets(tries_amx=False):  # so that not even AMX's self-check runs
        return forced
    supported: list[str] = module().instruction_sets()
    chosen = forced or supported[0]
    check_choice("On this processor, SHARDWISE_ISA", chosen, supported)
    return chosen
