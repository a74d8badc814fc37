"""Which lines a step trains on."""

import itertools
from collections.abc import Iterator

import numpy as np


def lines_by_step(lines: int, batch_size: int, seed: int, first_step: int) -> Iterator[list[int]]:
    """Endless. An epoch's last batch may be smaller. The order depends on nothing but these arguments."""
    starts = range(0, lines, batch_size)
    first_epoch, done = divmod(first_step, len(starts))
    for epoch in itertools.count(first_epoch):
        order = np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(lines)  # no NumPy release changes it
        for start in starts[done if epoch == first_epoch else 0 :]:
            yield order[start : start + batch_size].tolist()
