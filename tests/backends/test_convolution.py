"""The convolution and its state on each backend, against NumPy over each token's whole history."""

from dataclasses import replace

import numpy as np
import pytest

from shardwise.backends.interface import NO_STATE, Activation, Chunk, Convolution, Segment
from support.cuda import BACKENDS, CAPACITY, backend_named, runner_of

SLOTS, WIDTH = 6, 45
# Each step's chunks. A prompt with a snapshot, a fork from that, a tree of drafts, and slots that are used again.
STEPS = [
    [[(1, NO_STATE, 0), (69, 0, 1)], [(2, NO_STATE, 2)]],
    [[(1, 1, 1), (1, 1, 3), (1, 3, 4), (1, 1, 5)], [(1, 0, 2)]],
    [[(2, 4, 4)], [(1, NO_STATE, 1)], [(1, 5, 0)], [(1, 2, 2)]],
    [[(1, 1, 1)], [(3, 4, 3)], [(1, 0, 0)]],
]


def runner(name, weight, bias, activation, threads=3):
    def build(backend, matrix):
        states.append(state := backend.state((len(weight) - 1, weight.shape[1])))
        for slot in range(SLOTS):
            state.write(slot, np.full(state.shape, np.nan, np.float32))
        table, convolution = matrix(5, 1), Convolution(weight, bias, activation, state)

        def forward(ops):
            ops.share(ops.convolve(ops.given(WIDTH), convolution))
            return ops.keep_outputs(ops.embed(table, 0))

        return forward

    states = []
    return runner_of(backend_named(name, replace(CAPACITY, state_slots=SLOTS), threads=threads), build), *states


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("taps", "channels", "is_plain"), [(4, 37, False), (3, WIDTH, True), (1, 16, True)])
def test_segments_follow_their_slots(backend, taps, channels, is_plain):
    generator = np.random.default_rng(0)
    weight, bias = generator.random((taps, channels), np.float32), generator.random(channels, np.float32)
    run, state = runner(backend, weight, *((None, None) if is_plain else (bias, Activation("silu"))))
    histories = {NO_STATE: np.zeros((taps, channels))}
    for step in STEPS:
        chunks, expected = [], []
        for segments in step:
            x = generator.normal(size=(sum(count for count, _, _ in segments), WIDTH)).astype(np.float32)
            chunks.append(
                Chunk([0] * len(x), 1, [[*range(5)]], 0, vectors=x, segments=tuple(map(Segment._make, segments)))
            )
            rows = iter(x[:, :channels])
            for count, source, target in segments:
                history = histories[source]
                for _ in range(count):
                    history = np.vstack([history[1:], next(rows)])
                    expected.append((history * weight).sum(0))
                histories[target] = history
        expected = np.array(expected) if is_plain else (y := np.array(expected) + bias) / (1 + np.exp(-y))
        np.testing.assert_allclose(run(chunks).states[-1], expected, atol=1e-5)
    for slot in range(SLOTS):
        np.testing.assert_array_equal(state.read(slot), histories[slot][1:])


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ([], "do not cover"),
        ([(3, 0, 0)], "does not fit"),
        ([(2, SLOTS, 0)], "outside"),
        ([(2, 0, NO_STATE)], "outside"),
    ],
)
def test_the_native_program_refuses_segments_that_would_leave_its_memory(segments, message):
    run, _ = runner("cpu", np.ones((2, 3), np.float32), None, None)
    with pytest.raises(ValueError, match=message):
        run([Chunk([0, 0], 0, [[0]], 0, segments=tuple(segments))])
