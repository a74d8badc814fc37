"""The native kernels of latent attention and its indexer, against the reference."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shardwise.backends.interface import Chunk
from shardwise.backends.sparsity import Sparsity
from support.backends import CAPACITY, logits_of, on_cpu, on_reference
from support.latent import layer

IDS = np.random.default_rng(0).integers(200, size=330).tolist()
BLOCKS, OTHER_BLOCKS = [[*range(20, -1, -1)]], [[25, 22]]
TREE = (-1, 0, 0, -1, 2, 3)
INDEXER = (20, 10, 110)


def chunk(start, stop, **more):
    return Chunk(IDS[start:stop], start, BLOCKS, stop - start, **more)


STEPS = [
    [chunk(0, 170), Chunk(IDS[:19], 0, OTHER_BLOCKS, 2)],
    [chunk(170, 310)],
    [Chunk([7], 19, [[25, 28]], 1, copies=((22, 28),)), chunk(310, 311)],
    [chunk(311, 319, parents=TREE)],
]


@pytest.mark.parametrize("indexer", [None, INDEXER])
@pytest.mark.parametrize(
    ("heads", "cache_dtype", "sparsity"),
    [
        (5, "float32", None),
        (50, "bfloat16", None),
        (20, "float16", Sparsity(1, 120, 3)),
        (3, "int8", Sparsity(16, 7, 1, 2)),
        (32, "fp8", None),
    ],
)
def test_batches_trees_patterns_and_caches(heads, cache_dtype, sparsity, indexer):
    build, capacity = layer(heads, cache_dtype=cache_dtype, indexer=indexer), replace(CAPACITY, sparsity=sparsity)
    ours, theirs = (
        logits_of(run, STEPS)
        for run in (on_cpu(build, threads=3, capacity=capacity), on_reference(build, capacity=capacity))
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-5 if cache_dtype == "float32" else 2e-3)


@pytest.mark.parametrize("indexer", [None, INDEXER])
def test_bits_depend_on_neither_the_threads_nor_the_chunks_nor_a_tree(indexer):
    build = layer(indexer=indexer)
    whole = logits_of(on_cpu(build), [[chunk(0, 200)], [chunk(200, 300)]])
    cuts = [0, 1, 97, 287, 288, 289, 297]
    branch = Chunk([5, 6, *IDS[297:300]], 297, BLOCKS, 3, parents=(-1, 0, -1, 2, 3))
    steps = [*([chunk(start, stop)] for start, stop in pairwise(cuts)), [branch]]
    np.testing.assert_array_equal(logits_of(on_cpu(build, threads=3), steps), whole)


def test_a_context_of_more_parts_than_one_round_takes():
    capacity, blocks = replace(CAPACITY, step_tokens=1700, cache_blocks=110), [list(range(110))]
    steps = [[Chunk((IDS * 6)[:1700], 0, blocks, 1)], [Chunk([3], 1700, blocks, 1)]]
    build = layer(heads=1, sizes=(8, 2, 3, 3), context=1701)
    alone, shared = (logits_of(on_cpu(build, threads=threads, capacity=capacity), steps) for threads in (1, 2))
    np.testing.assert_array_equal(alone, shared)
