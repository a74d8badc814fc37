"""A native program whose sums go through a Group that is written in Python."""

import threading

import numpy as np
import pytest

from shardwise.backends.interface import Chunk, Projection
from support.backends import VOCABULARY, logits_of, on_cpu, steps_of


@pytest.fixture
def instruction_set():
    """Nothing here depends on it, so one is enough."""


class Doubling:
    def __init__(self):
        self.calls, self.failing_call = 0, None

    def all_reduce(self, values):
        assert threading.current_thread() is threading.main_thread()
        assert (values.dtype, values.ndim, values.flags.c_contiguous) == (np.float32, 1, True)
        self.calls += 1
        if self.calls == self.failing_call:
            raise ConnectionError("the peer is gone")
        values *= 2


def three_sums(_, matrix):
    table, projection = matrix(VOCABULARY, 19), Projection(matrix(19, 19))

    def forward(ops):
        x = ops.keep_outputs(ops.embed(table, 0))
        ops.capture(x)
        return ops.reduce(ops.reduce(ops.linear(ops.reduce(x), projection)))

    return forward


@pytest.mark.parametrize("threads", [1, 3])
def test_the_group_sums_in_place_and_its_exception_ends_the_step(threads):
    group = Doubling()
    run, steps = on_cpu(three_sums, threads=threads, group=group), [*steps_of(1, 30), [Chunk([1], 0, [[0]], 0)]]
    for passed in [0, 1, 2] * 10:
        group.failing_call = group.calls + passed + 1
        with pytest.raises(ConnectionError, match="the peer is gone"):
            run(steps[1], True)
        assert group.calls == group.failing_call
    assert run(steps[0], False)[1] == []
    np.testing.assert_array_equal(logits_of(run, steps), 8 * logits_of(on_cpu(three_sums), steps))
