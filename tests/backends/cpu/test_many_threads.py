"""A token has the same bits on any number of threads, also with more threads than cores."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import shardwise as sw
from shardwise import native
from shardwise.backends.interface import Activation, Attention, Capacity, Chunk, Mlp, Norm, Projection, Rotary, Routing
from shardwise.backends.sparsity import Sparsity
from support.backends import VOCABULARY, logits_of, on_cpu, on_reference, steps_of
from support.models import assert_matches, saved, tiny

CAPACITY = Capacity(step_tokens=600, step_outputs=600, cache_blocks=120)
BLOCKS = random.Random(0).sample(range(120), 120)
TOKENS = random.Random(1).choices(range(VOCABULARY), k=900)
LAYERS = {
    "plain": {},
    "window": {"window": 300},
    "sinks": {"sinks": (0.5, -90.0, 90.0, 2.0, 0.0, 1.0, 3.0)},
    "slopes": {"slopes": (0.0, 0.001, 0.01, 0.1, 0.2, 0.5, 1.0), "soft_cap": 2.0},
    "sparse": {},
}


@pytest.fixture
def instruction_set():
    """Nothing here depends on it, so one is enough."""


def one_kv_head(options, backend, matrix):
    table, rotary = matrix(VOCABULARY, 9 * 24, scale=1), Rotary((1.0, 0.1, 0.01))
    attention = Attention(backend.cache(1, 24, "float32"), 24, (0, 7), (0.0,) * 7, rotary, 0.2, None, None, None, None)
    return lambda ops: ops.keep_outputs(ops.attend(ops.embed(table, 0), replace(attention, **options)))


def chunk(start, stop, sequence=0):
    return Chunk(TOKENS[start:stop], start, [BLOCKS[sequence::2]], stop - start)


@pytest.mark.parametrize("name", LAYERS)
def test_a_long_context_has_the_same_bits_whole_and_in_parts(name):
    build = partial(one_kv_head, LAYERS[name])
    capacity = replace(CAPACITY, sparsity=Sparsity(1, 21, 3) if name == "sparse" else None)
    prompt = [[chunk(0, 500)], [chunk(500, 900)]]
    expected = logits_of(on_cpu(build, capacity=capacity), prompt)
    np.testing.assert_allclose(expected, logits_of(on_reference(build, capacity=capacity), prompt), atol=5e-5)
    edges = [0, 255, 256, 257, 510, 515, 767, 768, 769, 899, 900]
    for threads in (3, 7, 16):
        run = on_cpu(build, threads=threads, capacity=capacity)
        for step, (start, stop) in enumerate(pairwise(edges)):
            both = logits_of(run, [[chunk(step, step + 1, 1), chunk(start, stop)]])
            np.testing.assert_array_equal(both, expected[[step, *range(start, stop)]])


@pytest.mark.parametrize(("threads", "start"), [(1, 253), (7, 256), (16, 510)])
def test_a_tree_across_two_parts_has_the_bits_of_its_paths(threads, start):
    run = on_cpu(partial(one_kv_head, LAYERS["slopes"]), threads=threads, capacity=CAPACITY)
    run([chunk(0, start)], False)
    parents = (-1, -1, 0, 1, 1, 3, 2, 5, 4, 7)
    tree = chunk(start, start + len(parents))._replace(parents=parents)
    together = logits_of(run, [[tree]])
    for node in range(len(parents)):
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        chain = chunk(start, start + len(path))._replace(tokens=[tree.tokens[each] for each in path])
        np.testing.assert_array_equal(logits_of(run, [[chain]])[-1], together[node])


def rows_and_experts(_, matrix):
    """Row-wise operations of several widths follow one another, so that they reuse each other's buffers."""
    table, router = matrix(VOCABULARY, 300, scale=1), Projection(matrix(6, 300))
    up = partial(Projection, gate=None, activation=Activation("silu"))
    experts = [Mlp(up(matrix(200, 300)), Projection(matrix(300, 200))) for _ in range(6)]
    norm = Norm(None, None, 1e-5, False)

    def forward(ops):
        x = ops.reduce(ops.embed(table, 0))
        for width in (17, 250, 100):
            halves = ops.norm(ops.columns(x, range(width)), norm), ops.scale(ops.columns(x, range(width, 300)), 0.5)
            x = ops.add(x, ops.join(*halves[::-1]))
            ops.capture(x)
        x = ops.norm(ops.keep_outputs(x), norm)
        return ops.add(x, ops.reduce(ops.experts(x, ops.linear(x, router), experts, Routing(3))))

    return forward


@pytest.mark.parametrize("threads", [3, 7, 16])
def test_row_wise_operations_and_experts(threads):
    runs = on_cpu(rows_and_experts, threads=threads), on_cpu(rows_and_experts), on_reference(rows_and_experts)
    for size, outputs in [(1, 1), (2, 2), (5, 1), (11, 11), (40, 3), (200, 200)]:
        step = [Chunk(TOKENS[:size], 0, [list(range(13))], outputs)]
        many, one, reference = (np.stack([logits, *states]) for logits, states in (run(step, True) for run in runs))
        np.testing.assert_array_equal(many, one)
        np.testing.assert_allclose(many, reference, atol=5e-5)


@pytest.mark.parametrize(("tokens", "expected"), [(1, 3), (32, 7)])
@pytest.mark.parametrize("chosen", [1, 8])
def test_the_barriers_of_a_layer_do_not_grow_with_its_experts(tokens, expected, chosen):
    """After the router, the up and the down projections. Many rows add those of routing, norming and packing inputs."""

    def build(layers, _, matrix):
        table, router, norm = matrix(VOCABULARY, 64), Projection(matrix(16, 64)), Norm(None, None, 1e-5, False)
        experts = [Mlp(Projection(matrix(32, 64)), Projection(matrix(64, 32))) for _ in range(16)]

        def forward(ops):
            x = ops.keep_outputs(ops.embed(table, 0))
            for _ in range(layers):
                x = ops.norm(
                    ops.add(x, ops.reduce(ops.experts(x, ops.linear(x, router), experts, Routing(chosen)))), norm
                )
            return x

        return forward

    def barriers(layers):
        runner = on_cpu(partial(build, layers), threads=3).__self__
        runner.team.start_trace()
        runner.run([Chunk(TOKENS[:tokens], 0, [[0, 1]], tokens)])
        return len(runner.team.stop_trace().alone)

    assert barriers(3) - barriers(2) == expected


@pytest.mark.parametrize("threads", [(3, 3), (7, 2), (1, 4), (16, 16, 16), (3, 7, 4)])
def test_ranks_reduce_on_all_their_threads(threads):
    """Each rank is a Python thread here. The widest step takes several rounds on each lane."""
    module, ranks = native.module(), len(threads)
    memory = np.zeros(module.SharedGroup.bytes_needed(ranks) + 128, np.uint8)
    heartbeats, style = np.zeros((ranks, 1), np.uint64), module.WaitStyle(spin=False, futex=True)
    steps = steps_of(1, 2, 200, 5, 33, 1)

    def build(rank, _, matrix):
        table = matrix(VOCABULARY, 3000)
        return lambda ops: ops.keep_outputs(ops.reduce(ops.scale(ops.embed(table, 0), 1.1 + rank)))

    def run_rank(rank):
        shared = memory[-memory.ctypes.data % 128 :]
        group = module.SharedGroup(shared, rank, ranks, heartbeats[rank], style, native.instruction_set())
        results = logits_of(on_cpu(partial(build, rank), threads=threads[rank], group=group), steps)
        assert group.all_gather(bytes([rank])) == [bytes([each]) for each in range(ranks)]
        return results

    expected = sum(logits_of(on_cpu(partial(build, rank)), steps) for rank in range(ranks))
    with ThreadPoolExecutor(ranks) as pool:
        for results in pool.map(run_rank, range(ranks)):
            np.testing.assert_array_equal(results, expected)
    assert heartbeats.min() == heartbeats.max() > 0


@pytest.mark.parametrize(("cache_split", "threads"), [("heads", 7), ("positions", 3)])
def test_a_long_context_through_real_ranks(cache_split, threads, tmp_path):
    model = tiny(max_position_embeddings=2048)
    with sw.LLM(saved(model, tmp_path), tp=2, threads=threads, cache_split=cache_split) as llm:
        assert_matches(llm, model, random.Random(0).choices(range(101), k=1020), new_tokens=8)
