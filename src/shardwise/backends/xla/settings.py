"""What the caller settles about XLA programs. It imports no JAX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardwise.backends.interface import BLOCK_TOKENS, Capacity
from shardwise.errors import InvalidArgument, check_integer, check_keywords

_LEAST = {"batch": 1, "prompt": 16, "context": 128}
# A program holds all the keys that it reads, and all their scores, at once. A long context so allows fewer tokens.
MOST_GATHERED = 1 << 16  # sequences times context
MOST_SCORES = 1 << 22  # prompt tokens times context, for each head


@dataclass(frozen=True)
class XlaSettings:
    devices: tuple[int, ...]  # among JAX's local ones
    buckets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dump_folder: Path | None = None


def read_buckets(given: object) -> dict[str, list[int]]:
    if not isinstance(given, Mapping) or not all(isinstance(each, list | tuple) and each for each in given.values()):
        raise InvalidArgument(
            f'buckets must be a dict of lists, such as {{"context": [256, 2048], "batch": [1, 8]}}, not {given!r}.'
        )
    check_keywords(map(str, given), _LEAST)
    return {
        name: sorted(check_integer(f"Each {name} bucket", size, 1, 2**24) for size in sizes)
        for name, sizes in given.items()
    }


class Buckets:
    """The sizes that programs are compiled for, ascending. Contexts are whole blocks, and the last holds any."""

    def __init__(self, given: Mapping[str, Sequence[int]], capacity: Capacity) -> None:
        def sizes(name: str, most: int) -> set[int]:
            powers = [_LEAST[name] << doublings for doublings in range(most.bit_length())]
            return {min(size, most) for size in given.get(name) or [*powers, most]}

        longest = min(capacity.context or 2**24, capacity.cache_blocks * BLOCK_TOKENS)
        self.contexts = sorted({size + -size % BLOCK_TOKENS for size in sizes("context", longest) | {longest}})
        self._batches = sorted(sizes("batch", capacity.step_outputs))
        self._prompts = sorted(sizes("prompt", min(capacity.step_tokens, longest)))

    def context(self, count: int) -> int:
        return fitting(self.contexts, count)

    def batches(self, context: int) -> list[int]:
        return _up_to(self._batches, MOST_GATHERED // context)

    def prompts(self, context: int) -> list[int]:
        """No larger than the first that holds the whole context."""
        return _up_to(self._prompts, min(MOST_SCORES // context, fitting(self._prompts, context)))


def fitting(sizes: Sequence[int], count: int) -> int:
    """The smallest that holds `count`, or else the largest."""
    return next((size for size in sizes if size >= count), sizes[-1])


def _up_to(sizes: list[int], most: int) -> list[int]:
    return [size for size in sizes if size <= most] or [max(1, most)]
