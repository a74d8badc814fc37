"""The recurrence of gated delta net and Mamba-2 on each backend, against its definition in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shardwise import native
from shardwise.backends.interface import NO_STATE, Capacity, Chunk, Recurrence, Segment
from support.cuda import BACKENDS, backend_named, runner_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CAPACITY = Capacity(step_tokens=100, step_outputs=8, cache_blocks=8, context=128, state_slots=5)
RULES = pytest.mark.parametrize("rule", ["delta", "mamba"])
# Each chunk's segments: a prompt with a snapshot, beside a single token; then a draft tree, beside a copy that goes on.
STEPS = [
    [[(70, NO_STATE, 0), (3, 0, 1)], [(1, NO_STATE, 2)]],
    [[(1, 1, 1), (1, 1, 3), (1, 1, 4), (1, 3, 3)], [(2, 0, 2)]],
    [[(1, 3, 3)], [(1, 4, 0)], [(1, 2, 2)]],
]


def layer_of(rule, key_dim, value_dim):
    """Its heads forget slowly, at once, and in between."""
    rates, biases = np.array([0.02, 300, 1], np.float32), np.array([0.5, 1, -6], np.float32)
    skips, limits = (np.array([0.5, -1, 0], np.float32), (0.004, 1.5)) if rule == "mamba" else (None, (0.0, np.inf))
    return Recurrence(None, (0, 1, 3), key_dim, value_dim, rates, biases, limits, skips)


def inputs_of(layer, tokens):
    """The queries, keys and values, a column that nothing reads, and two for each head."""
    width = 2 * layer.groups * layer.key_dim + layer.heads * (layer.value_dim + 2) + 1
    return np.random.default_rng(tokens).normal(size=(tokens, width)).astype(np.float32)


def expected(layer, steps, x):
    slots, rows, results = {NO_STATE: np.zeros((layer.heads, layer.key_dim, layer.value_dim))}, iter(x), []
    for tokens, source, target in (segment for step in steps for chunk in step for segment in chunk):
        state = slots[source]
        for _ in range(tokens):
            qk, value, _, b, a = np.split(next(rows).astype(float), [4 * layer.key_dim, -7, -6, -3])
            (query, key), value = qk.reshape(2, 2, -1)[:, [0, 1, 1], :, None], value.reshape(3, 1, -1)
            step = np.logaddexp(0, a + layer.step_biases).clip(*layer.step_limits)[:, None, None]
            state = state * np.exp(-layer.rates[:, None, None] * step)
            if layer.delta_rule:
                query, key = (each / np.sqrt((each**2).sum(1, keepdims=True) + 1e-6) for each in (query, key))
                state = state + key * (value - (key * state).sum(1, keepdims=True)) / (1 + np.exp(-b[:, None, None]))
                results.append((query * state).sum(1) / layer.key_dim**0.5)
            else:
                state = state + key * value * step
                results.append((query * state).sum(1) + layer.skips[:, None] * value[:, 0])
        slots[target] = state
    return np.reshape(results, (len(x), -1))


def computed(backend, layer, steps, x, threads=2, dtype="float32"):
    def build(backend, matrix):
        table, state = matrix(5, 1), backend.state((layer.heads, layer.key_dim, layer.value_dim))
        state.values[:] = np.nan
        recurrence = replace(layer, state=state)

        def forward(ops):
            given = ops.given(x.shape[1])
            ops.share(ops.recur(ops.columns(given, range(x.shape[1] - 7)), given, recurrence))
            return ops.keep_outputs(ops.embed(table, 0))

        return forward

    run, results, row = runner_of(backend_named(backend, CAPACITY, None, dtype, threads), build, dtype), [], 0
    for step in steps:
        chunks = []
        for segments in step:
            count = sum(tokens for tokens, _, _ in segments)
            vectors, row = x[row : row + count], row + count
            segments = tuple(Segment(*each) for each in segments)
            start = int(segments[0].source != NO_STATE)  # a GPU takes a few later tokens one by one
            chunks.append(Chunk([0] * count, start, [list(range(8))], 0, vectors=vectors, segments=segments))
        results.append(run(chunks).states[-1])
    return np.concatenate(results)


@RULES
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sizes", [(5, 19), pytest.param((128, 70), marks=pytest.mark.exhaustive)], ids=str)
def test_prompts_snapshots_and_draft_trees(backend, rule, sizes):
    x = inputs_of(layer := layer_of(rule, *sizes), 83)
    np.testing.assert_allclose(computed(backend, layer, STEPS, x), expected(layer, STEPS, x), rtol=2e-5, atol=1e-4)


@RULES
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("sizes", [(5, 19), (128, 70), (256, 16)], ids=str)
@pytest.mark.sweep("19.-bfloat16-delta")
def test_the_triton_kernels_for_16_bits_lose_about_their_last_bit(rule, dtype, sizes):
    x = inputs_of(layer := layer_of(rule, *sizes), 83)
    x[40:70, 2 * sizes[0] : 4 * sizes[0]] = x[40, 2 * sizes[0] : 4 * sizes[0]]  # a key that repeats
    x = torch.from_numpy(x).to(getattr(torch, dtype)).float().numpy()
    ours, exact = computed("cuda", layer, STEPS, x, dtype=dtype), expected(layer, STEPS, x)
    assert (np.linalg.norm(ours - exact, axis=1) < 0.02 * np.linalg.norm(exact, axis=1)).all()
    assert np.linalg.norm(ours - exact) < (0.008 if dtype == "bfloat16" else 0.002) * np.linalg.norm(exact)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_key_that_repeats_at_full_strength(backend):
    """The worst case for the triangular system of the chunked form."""
    x, steps = inputs_of(layer := layer_of("delta", 8, 8), 32), [[[(32, NO_STATE, 0)]]]
    x[:, 16:32], x[:, -6:-3], x[:, -3:] = x[0, 16:32], 9, -9
    np.testing.assert_allclose(computed(backend, layer, steps, x), expected(layer, steps, x), atol=1e-5)


@RULES
@pytest.mark.parametrize("instruction_set", native.module().instruction_sets())
def test_the_bits_on_the_cpu_depend_on_neither_the_steps_nor_the_threads(rule, instruction_set, monkeypatch):
    monkeypatch.setenv("SHARDWISE_ISA", instruction_set)
    x, whole = inputs_of(layer := layer_of(rule, 24, 70), 9), [[[(9, NO_STATE, 0)]]]
    at_once = computed("cpu", layer, whole, x, threads=1)
    np.testing.assert_allclose(at_once, expected(layer, whole, x), atol=1e-4)
    cut = [[[(1, NO_STATE, 0)]], [[(6, 0, 1), (1, 1, 2)]], [[(1, 2, 2)]]]
    np.testing.assert_array_equal(computed("cpu", layer, cut, x, threads=4), at_once)
