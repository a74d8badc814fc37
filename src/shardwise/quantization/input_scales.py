"""A scale for each input of a matrix. Its weights are divided by that before rounding, and the input is multiplied.

That moves rounding errors from the inputs that tend to be large to the others, and needs no data. The scales come from
the whole matrix, so every rank finds the same ones. They take only sums and square roots, which round alike everywhere.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import TensorSource, whole

_RUNS, _RUN_ROWS = 8, 64  # of the sample
_LEAST, _MOST = 1 / 8, 2  # the sample may mislead, and a large scale coarsens the rounding of other inputs


class InputScales:
    """Computed when they are first read. Matrices that have the same object can be multiplied as one."""

    def __init__(self, inputs: int, compute: Callable[[], Array]) -> None:
        self.shape, self._compute, self._lock = (inputs,), compute, threading.Lock()
        self._values: Array | None = None

    @staticmethod
    def of_weights(matrices: Sequence[TensorSource]) -> "InputScales":
        return InputScales(matrices[0].shape[1], partial(_from_weights, matrices))

    @staticmethod
    def of_norm(weight: TensorSource, offset: float) -> "InputScales":
        """Where the inputs come from a norm that multiplies by `weight + offset`."""
        return InputScales(weight.shape[0], partial(_from_norm, weight, offset))

    @np.errstate(all="ignore")
    def values(self) -> Array:
        with self._lock:
            if self._values is None:
                # In 16 bits, so that the order in which a checkpoint has the rows hardly ever matters.
                rounded = convert(np.nan_to_num(self._compute(), nan=1).clip(_LEAST, _MOST), "bfloat16")
                self._values = convert(rounded, "float32")
            return self._values


def _from_weights(matrices: Sequence[TensorSource]) -> Array:
    """Training leaves small weights on large inputs. Rows and columns are evened out in turns to find those."""
    runs = max(1, _RUNS // len(matrices))
    samples = [each.read([_sampled_rows(each.shape[0], runs), *whole(each.shape[1:])]) for each in matrices]
    squares = np.square(np.concatenate([convert(each, "float32") for each in samples]))
    variances, spare = np.ones(squares.shape[1], np.float32), np.empty_like(squares)
    for _ in range(2):
        of_rows = np.multiply(squares, 1 / variances, out=spare).sum(1, keepdims=True)
        variances = np.multiply(squares, np.where(of_rows > 1e-30, 1 / of_rows, 0), out=spare).sum(0)
        variances = np.maximum(variances / variances.mean(), 1e-3)
    deviations = np.sqrt(variances)
    scales: Array = deviations * np.sqrt(np.sqrt(deviations))
    return scales


def _sampled_rows(count: int, runs: int) -> Ranges:
    if count <= runs * _RUN_ROWS:
        return (range(count),)
    return tuple(range(count * run // runs, count * run // runs + _RUN_ROWS) for run in range(runs))


def _from_norm(weight: TensorSource, offset: float) -> Array:
    sizes = np.abs(convert(weight.read(whole(weight.shape)), "float32") + offset)
    scales: Array = np.sqrt(np.minimum(np.median(sizes) / sizes, 1))
    return scales
