"""Native attention in which a token sees only some of the earlier ones."""

import random
from dataclasses import replace

import numpy as np
import pytest

from shardwise.backends.interface import BLOCK_TOKENS, FREED, Attention, Chunk, Rotary
from shardwise.backends.sparsity import Sparsity
from support.backends import CAPACITY, VOCABULARY, logits_of, on_cpu, on_reference

CACHES = ["float32", "int8", "bfloat16", "fp8", "float16"]
PATTERNS = [
    None,
    Sparsity(1, 1),
    Sparsity(1, 21, 3),
    Sparsity(7, 2, 1, 3, seed=5),
    Sparsity(1, 5, 2, 14),
    Sparsity(32, 1, 0, 1),
    Sparsity(16, 3, 2),
]


class Layer:
    """Learned positions, then attention with every option drawn from the seed."""

    def __init__(self, seed):
        self.random = generator = random.Random(seed)
        self.dim, self.starts = generator.choice([2, 10, 24, 80]), generator.choice([(0, 1), (0, 2, 5, 6), (0, 7)])
        self.slopes = tuple(generator.random() * (seed % 2) / 8 for _ in range(self.starts[-1]))
        self.rotary = Rotary(tuple(0.5**i for i in range(generator.randint(1, self.dim // 2))))
        self.window, self.soft_cap = [None, 3, None, 70][seed % 4], generator.choice([None, 2.0])
        self.dtype, self.threads = CACHES[seed % len(CACHES)], 1 + seed % 3
        self.capacity = replace(CAPACITY, sparsity=PATTERNS[seed % len(PATTERNS)])

    def __call__(self, backend, matrix):
        kv_heads = len(self.starts) - 1
        words, places = (
            matrix(rows, (self.starts[-1] + 2 * kv_heads) * self.dim, scale=0.7) for rows in (VOCABULARY, 300)
        )
        self.cache = backend.cache(kv_heads, self.dim, self.dtype)
        options = self.slopes, self.rotary, self.dim**-0.5, self.soft_cap, self.window, None, None
        attention = Attention(self.cache, self.dim, self.starts, *options)
        return lambda ops: ops.keep_outputs(
            ops.attend(ops.add(ops.embed(words, 0), ops.embed(places, 0, by_position=True)), attention)
        )

    def on_cpu(self):
        return on_cpu(self, threads=self.threads, capacity=self.capacity)

    def chunk(self, start, blocks, plain, nodes=0):
        parents = tuple(self.random.choice([i - 1, self.random.randint(-1, i - 1)]) for i in range(nodes))
        tokens = self.random.choices(range(VOCABULARY), k=plain + nodes)
        return Chunk(tokens, start, [blocks], len(tokens), parents=parents)

    def unseen_blocks(self, chunk):
        """Places in the chunk's table."""
        positions, sparsity = chunk.positions(), self.capacity.sparsity
        spans = sparsity.spans(positions) if sparsity else [[(0, position + 1)] for position in positions]
        seen = {
            token // BLOCK_TOKENS
            for position, own in zip(positions, spans, strict=True)
            for start, stop in own
            for token in range(max(start, position + 1 - (self.window or 999)), stop)
        }
        return sorted(set(range(chunk.start // BLOCK_TOKENS)) - seen)


@pytest.mark.parametrize("seed", range(14))
def test_trees_and_patterns_match_the_reference_without_reading_other_blocks(seed):
    layer = Layer(seed)
    reference, run = on_reference(layer, capacity=layer.capacity), layer.on_cpu()
    memory = layer.cache.memory.reshape(CAPACITY.cache_blocks, -1)
    memory[:] = 0xFF  # NaN, as a value or as a scale
    blocks, lengths, errors = layer.random.sample(range(30), 30), [0, 0], []
    for sizes in [((0, 9), (37, 0)), ((90, 5), (1, 63)), ((1, 0), (100, 0)), ((75, 0), (0, 20)), ((1, 30), (1, 2))]:
        chunks = [layer.chunk(lengths[i], blocks[i::2], *sizes[i]) for i in range(2)]
        lengths = [length + plain for length, (plain, _) in zip(lengths, sizes, strict=True)]
        unseen = [chunk.tables[0][place] for chunk in chunks for place in layer.unseen_blocks(chunk)]
        freed = [
            chunk._replace(tables=[[FREED if b in unseen[::2] else b for b in chunk.tables[0]]]) for chunk in chunks
        ]
        kept, memory[unseen] = memory[unseen], 0xFF
        errors.append(np.abs(run(freed, False)[0] - reference(chunks, False)[0]))
        memory[unseen] = kept
    # A key near a tie may round the other way in a narrow cache.
    assert np.concatenate(errors).max() < {"float32": 2e-5, "int8": 5e-2, "fp8": 0.2}.get(layer.dtype, 1e-2)
    assert np.concatenate(errors).mean() < 1e-5


@pytest.mark.parametrize("seed", range(7))
def test_a_node_has_the_bits_of_its_path_decoded_token_by_token(seed):
    layer = Layer(seed)
    run, blocks, start = layer.on_cpu(), layer.random.sample(range(30), 30), layer.random.randint(1, 130)
    tree = layer.chunk(0, blocks, start, nodes=layer.random.choice([7, 40, 64]))
    together = logits_of(run, [[tree]])
    for node, parent in enumerate(tree.parents):
        path = [node]
        while parent >= 0:
            path, parent = [parent, *path], tree.parents[parent]
        steps = [[Chunk([tree.tokens[start + each]], start + depth, [blocks], 1)] for depth, each in enumerate(path)]
        np.testing.assert_array_equal(logits_of(run, steps)[-1], together[start + node])


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_a_copied_block_continues_its_sequence(seed):
    layer = Layer(seed)
    run, prompt = layer.on_cpu(), layer.chunk(0, [4, 2], 21)
    run([prompt], False)
    forks = [
        Chunk([7], 21, [[4, 9]], 1, copies=((2, 9),)),
        Chunk([8], 21, [[4, 0]], 1, copies=((9, 0),)),
        Chunk([9], 21, [[4, 2]], 1),
    ]
    whole = [[Chunk(prompt.tokens + fork.tokens, 0, [[11, 12]], 1)] for fork in forks]
    np.testing.assert_array_equal(logits_of(run, [forks]), logits_of(run, whole))


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([1], 16, [[0, FREED]], 1), "writes to a freed"),
        (Chunk([1], 40, [[FREED, 1, 2]], 1), "attends to a freed"),
        (Chunk([1], 50, [[0, FREED, 2, 3]], 1), "attends to a freed"),
        (Chunk([1], 80, [[0, -2, 2, 3, 4, 5]], 1), "does not fit"),
        (Chunk([1], 2**31 - 1, [[0]], 1), "does not fit"),
        (Chunk([1, 2], 15, [[0]], 1, parents=(-1, -1)), "does not fit"),
        (Chunk([1, 2], 0, [[0]], 1, parents=(-1, 1)), "after its parent"),
        (Chunk([1, 2], 0, [[0]], 1, parents=(-2,)), "after its parent"),
        (Chunk([1], 0, [[0]], 1, parents=(-1, 0)), "too many nodes"),
        (Chunk([1] * 65, 0, [[0, 1, 2, 3, 4]], 1, parents=(-1,) * 65), "too many nodes"),
        (Chunk([1], 3, [[0]], 1, copies=((FREED, 0),)), "copies outside"),
        (Chunk([1], 3, [[0]], 1, copies=((30, 0),)), "copies outside"),
        (Chunk([1], 3, [[0]], 1, copies=((0, 30),)), "copies outside"),
        (Chunk([1], 3, [], 1), "lacks a block table"),
    ],
)
def test_a_chunk_that_would_reach_outside_its_blocks_is_refused(chunk, message):
    layer = Layer(0 if chunk.parents else 2)  # under a pattern, Python would stumble over the tree first
    assert chunk.parents or (layer.capacity.sparsity, layer.window) == (Sparsity(1, 21, 3), None)
    with pytest.raises(ValueError, match=message):
        layer.on_cpu()([chunk], False)
