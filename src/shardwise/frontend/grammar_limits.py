"""Refusing a grammar that would take long to compile. llguidance cannot be interrupted once it has begun."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from shardwise.distributed.caller.spare_ranks import rank_environment

_MOST_OPTIONAL_KEYS = 1024  # of one object; the cost of compiling, and of each key's mask, grows with the square
_DEEPEST_REFERENCES = 1500  # llguidance follows them by recursion, and overflows its stack at about 3,000 levels
_LONGEST_QUICK = 8192  # characters
_COMPILE_WITHIN = """
import os, signal, sys, llguidance
os.nice(5)
grammar = sys.stdin.buffer.read().decode()
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
llguidance.LLMatcher.validate_grammar(grammar)
"""


def check_schema(schema: object) -> None:
    # A chain of references visits each target once, so it is no deeper than their deepest mentions together.
    depths: dict[str, int] = {}
    for depth, each in _objects(schema):
        if isinstance(each.get("$ref"), str):
            depths[each["$ref"]] = depth
        keys, required = each.get("properties"), each.get("required")
        if isinstance(keys, dict) and len(keys) > _MOST_OPTIONAL_KEYS:
            optional = len(keys.keys() - map(str, required if isinstance(required, list) else ()))
            if optional > _MOST_OPTIONAL_KEYS:
                raise ValueError(f"an object has {optional:,} optional keys, and the limit is {_MOST_OPTIONAL_KEYS:,}")
    if sum(depths.values()) > _DEEPEST_REFERENCES:
        raise ValueError(f"the depths of its {len(depths)} references add up to more than {_DEEPEST_REFERENCES:,}")


def may_be_slow(grammar: str) -> bool:
    """A long one, one that a user wrote, or a schema that intersects alternatives, which multiplies them."""
    return len(grammar) > _LONGEST_QUICK or grammar.startswith('{"grammars"') or '"allOf"' in grammar


def compiles_within(grammar: str, cpu_seconds: float) -> bool:
    """Tries it in a process of its own, which the system ends at that time."""
    command = [sys.executable, "-P", "-S", "-c", _COMPILE_WITHIN, str(cpu_seconds)]
    ended = subprocess.run(command, input=grammar.encode(), capture_output=True, env=rank_environment())
    if ended.returncode not in (0, -signal.SIGPROF):
        raise ValueError(f"compiling it ended with status {ended.returncode}: {ended.stderr.decode()[-200:]}")
    return not ended.returncode


def _objects(schema: object) -> Iterator[tuple[int, dict[str, Any]]]:
    """All that it holds, with their depths, the shallowest first."""
    level, depth = [schema], 0
    while level:
        depth += 1
        yield from ((depth, each) for each in level if isinstance(each, dict))
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [value for values in nested for value in values]
