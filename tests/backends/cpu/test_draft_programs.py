"""What a draft needs of a native program: vectors in, features out, and the model's threads."""

import sys
from pathlib import Path

import numpy as np
import pytest

from shardwise.backends.interface import NO_TOKEN, Chunk, Projection
from shardwise.errors import ShardwiseError
from support.backends import VOCABULARY, logits_of, lone_group, on_cpu, on_reference, steps_of


@pytest.fixture
def instruction_set():
    """Nothing here depends on it, so one is enough."""


def head(_, matrix):
    table, layers = matrix(VOCABULARY, 19, scale=1), [Projection(matrix(19, 19)) for _ in range(4)]

    def forward(ops):
        x = ops.linear(ops.add(ops.embed(table, 0), ops.given(19)), layers[0])
        ops.capture(x)
        logits = ops.linear(ops.keep_outputs(x), layers[1])
        features = ops.linear(ops.add(x, ops.given(19)), layers[2])
        ops.share(features)
        ops.capture(ops.linear(ops.linear(features, layers[3]), layers[3]))  # must not reuse a result's buffer
        return logits

    return forward


def test_given_vectors_last_one_step_and_shared_rows_are_copies():
    vectors = np.random.default_rng(0).normal(size=(9, 19)).astype(np.float32)
    steps = [
        [Chunk([1, 2], 0, [[0]], 1), Chunk([NO_TOKEN, 3, 4], 0, [[1]], 2, vectors=vectors[:3])],
        [Chunk([5], 0, [[0]], 0, vectors=vectors[8:]), Chunk([6, 7, 8, 9, 10], 0, [[1]], 1)],
        [Chunk([11, 12], 0, [[0]], 2)],
    ]

    def results(run):
        for index, chunks in enumerate(steps):
            logits, states = run(chunks, index == 1)
            yield from (logits.copy(), *states)

    for ours, theirs in zip(list(results(on_cpu(head, threads=2))), results(on_reference(head)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_vectors_that_the_program_would_not_read_are_refused():
    run = on_cpu(lambda _, matrix: lambda ops: ops.keep_outputs(ops.embed(matrix(4, 4), 0)))
    with pytest.raises(ShardwiseError, match="reads none"):
        run([Chunk([1], 0, [[0]], 1, vectors=np.ones((1, 4), np.float32))], False)


@pytest.mark.skipif(sys.platform != "linux", reason="lists threads in /proc")
def test_the_programs_of_a_group_share_their_threads():
    group, before = lone_group(), set(Path("/proc/self/task").iterdir())
    model, draft = (on_cpu(head, threads=3, group=group) for _ in range(2))
    assert len(set(Path("/proc/self/task").iterdir()) - before) == 2
    expected = logits_of(model, steps_of(30))
    del model
    np.testing.assert_array_equal(logits_of(draft, steps_of(30)), expected)
