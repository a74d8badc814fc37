"""The Triton kernels of latent attention and its indexer, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from shardwise.backends.interface import Chunk
from shardwise.backends.sparsity import Sparsity
from support.cuda import CAPACITY, gpu_of, run_on_both
from support.latent import layer

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
BLOCKS = [[4, 2, 7]]
STEPS = [
    [Chunk(list(range(18)), 0, BLOCKS, 3), Chunk([8, 9], 0, [[1]], 1)],
    [Chunk([30], 18, BLOCKS, 1), Chunk([31], 2, [[5]], 1, copies=((1, 5),)), Chunk([32], 0, [[6]], 1)],
    [Chunk([40, 41, 42, 43], 19, BLOCKS, 4, parents=(-1, -1, 1))],
    [Chunk([44], 21, BLOCKS, 1)],
]
CASES = {
    "dense": ("float32", "float32", None, None),
    "indexed": ("float32", "int8", (18, 10, 7), Sparsity(1, 9, 2)),
    "half": ("bfloat16", "bfloat16", None, None),
    "fp8": ("float16", "fp8", None, Sparsity(4, 2, 1, 1)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep("indexed")
def test_batches_trees_patterns_and_caches(case):
    dtype, cache_dtype, indexer, sparsity = CASES[case]
    build = layer(18 if case == "dense" else 3, cache_dtype=cache_dtype, indexer=indexer, context=24)
    ours, theirs = run_on_both(build, STEPS, dtype, gpu_of(processors=3), replace(CAPACITY, sparsity=sparsity))
    np.testing.assert_allclose(ours, theirs, atol=1e-4 if dtype == "float32" else 0.08)
