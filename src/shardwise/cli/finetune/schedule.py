"""Which lines each step trains on, and which are held out. Neither depends on the mesh."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwise.cli.finetune.settings import Hyperparameters
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.errors import InvalidArgument

Lines = NDArray[np.int64]  # their numbers in a token file
_HOLD_OUT = 2**32 - 1  # in place of an epoch's number, to seed that choice


@dataclass(frozen=True)
class Schedule:
    tokens: TokenFile
    hparams: Hyperparameters
    max_length: int

    def __post_init__(self) -> None:
        if self.held_out_count >= self.tokens.lines:
            raise InvalidArgument(
                f"--eval-fraction {self.hparams.eval_fraction:g} leaves no line to train on, of {self.tokens.lines:,}. "
                "Lower it, or add data."
            )
        if self.warmup_steps >= self.steps:
            raise InvalidArgument(
                f"--warmup-steps is {self.warmup_steps}, but the whole run has {self.steps} steps. Lower it."
            )

    @cached_property
    def steps(self) -> int:
        if self.hparams.steps:
            return self.hparams.steps
        epochs = self.hparams.epochs or 1
        if not self.hparams.packing:
            lines = self.tokens.lines - self.held_out_count
            return max(1, _rounded_up(epochs * math.ceil(lines / self.hparams.batch_size)))
        lengths = (sum(1 for _ in self._epoch(epoch)) for epoch in range(math.ceil(epochs)))
        return max(1, sum(_rounded_up(min(1, epochs - epoch) * each) for epoch, each in enumerate(lengths)))

    @property
    def warmup_steps(self) -> int:
        hparams = self.hparams
        if hparams.warmup_ratio is not None:
            return min(_rounded_up(hparams.warmup_ratio * self.steps), self.steps - 1)
        if hparams.warmup_steps is not None:
            return hparams.warmup_steps
        return 0 if hparams.lr_scheduler == "constant" else self.steps // 20

    @property
    def eval_steps(self) -> int:
        return self.hparams.eval_steps or math.ceil(self.steps / 10)

    @property
    def held_out_count(self) -> int:
        return _rounded_up((self.hparams.eval_fraction or 0) * self.tokens.lines)

    def split(self) -> tuple[Lines, Lines]:
        """The lines to train on, and those that are held out."""
        if not (count := self.held_out_count):
            return np.arange(self.tokens.lines), np.arange(0)
        order = self._random(_HOLD_OUT).permutation(self.tokens.lines)
        return np.sort(order[count:]), np.sort(order[:count])

    def lines_by_step(self, done: int = 0) -> Iterator[list[int]]:
        """For each step after those that are done. An epoch's last step may have fewer."""
        steps = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        return (each.tolist() for each in itertools.islice(steps, done, self.steps))

    def first_epoch(self) -> Iterator[list[int]]:
        """Its steps, as far as the run goes."""
        return (each.tolist() for each in itertools.islice(self._epoch(0), self.steps))

    def batched(self, tokens: TokenFile, lines: Lines) -> Iterator[Lines]:
        """In their order, as many at a time as a step takes."""
        size = self.hparams.batch_size
        if self.hparams.packing:
            ends = _ends_of_packed_steps(tokens.lengths()[lines], size, self.max_length)
        else:
            ends = iter(range(size, len(lines) + size, size))
        return (lines[start:end] for start, end in itertools.pairwise(itertools.chain([0], ends)))

    def _epoch(self, number: int) -> Iterator[Lines]:
        self._random(number).shuffle(lines := self.split()[0])
        return self.batched(self.tokens, lines)

    def _random(self, stream: int) -> np.random.RandomState:
        return np.random.RandomState([*divmod(self.hparams.seed, 2**32), stream])  # no NumPy release changes it


def _ends_of_packed_steps(lengths: NDArray[np.integer], rows: int, max_length: int) -> Iterator[int]:
    """Each line goes to the fullest row that has room for it. The first that fits in none begins the next step."""
    rooms = [max_length] * rows  # in ascending order
    for index, length in enumerate(map(int, np.minimum(lengths, max_length))):  # a line may be several sequences
        if length > rooms[-1]:
            yield index
            rooms = [max_length] * rows
        bisect.insort(rooms, rooms.pop(bisect.bisect_left(rooms, length)) - length)
    if len(lengths):
        yield len(lengths)


def _rounded_up(count: float) -> int:
    return math.ceil(round(count, 6))  # 1.1 * 50 is a little over 55
