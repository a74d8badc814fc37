"""Trees, sparse patterns, copied blocks and given vectors against the reference, and which steps are graphs."""

import random
from dataclasses import replace

import numpy as np
import pytest

from shardwise.backends.cache_spec import CacheGroups, Reach
from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.batch import MOST_PADDING, Batch, Shape, most_items, tables_of
from shardwise.backends.cuda.buckets import Buckets
from shardwise.backends.interface import BLOCK_TOKENS, FREED, NO_TOKEN, Attention, Capacity, Chunk, Rotary, Segment
from shardwise.backends.sampling import Pick
from shardwise.backends.sparsity import Sparsity
from shardwise.distributed.collectives.communicator import Alone
from shardwise.tensors.dtypes import convert
from support.cuda import CAPACITY, gpu_of, run_on_both

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
VOCABULARY, DIM = 50, 6
POISON = VOCABULARY  # a token whose key and value are NaN on the cuda backend


def attending(dtype, cache_dtype, window=None, slopes=(0.0, 0.0), soft_cap=None):
    def build(backend, matrix):
        is_ours, width = isinstance(backend, CudaBackend), 4 * DIM
        row = convert(np.full((1, width), np.nan if is_ours else 0.0), dtype if is_ours else "float32")
        table, poison = matrix(VOCABULARY, width, scale=1), backend.matrix((1, width), [row], None)
        cache, rotary = backend.cache(1, DIM, cache_dtype), Rotary((1.0, 0.1))
        attention = Attention(cache, DIM, (0, 2), slopes, rotary, 0.4, soft_cap, window, None, None)

        def forward(ops):
            qkv = ops.reduce(ops.add(ops.embed(table, 0), ops.embed(poison, POISON)))
            return ops.keep_outputs(ops.attend(qkv, attention))

        return forward

    return build


def assert_same(ours, theirs, dtype="float32", cache_dtype="float32"):
    # A key near a tie may round the other way in a narrow cache.
    assert np.abs(ours - theirs).max() < (2e-5 if cache_dtype == "float32" else 0.08)
    assert np.abs(ours - theirs).mean() < {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}[dtype]


def seen_by(chunks, sparsity, window):
    seen = set()
    for position in (each for chunk in chunks for each in chunk.positions()):
        spans = sparsity.spans([position])[0] if sparsity else [(0, position + 1)]
        seen |= {each for span in spans for each in range(*span) if not window or position - each < window}
    return seen


@pytest.mark.parametrize(
    ("seed", "dtype", "cache_dtype", "sparsity", "window", "prefill"),
    [
        (1, "float32", "int8", None, 3, 17),
        (2, "float16", "float16", Sparsity(1, 5, 3), None, 133),
        (4, "float32", "float32", Sparsity(3, 2, 1, 5, seed=1), None, 23),
        (5, "float32", "fp8", Sparsity(7, 1, 2, 2, seed=2), 29, 18),
        (7, "float32", "float32", Sparsity(5, 2, 8), 21, 27),
    ],
)
@pytest.mark.sweep("^[15]-")
def test_trees_and_patterns_read_only_what_they_see(seed, dtype, cache_dtype, sparsity, window, prefill):
    generator = random.Random(seed)
    blocks = generator.sample(range(30), 30)

    def chunk(start, own_blocks, plain, nodes):
        parents = tuple(generator.randint(max(-1, node - 3), max(-1, node - 2 + node % 2)) for node in range(nodes))
        tokens = generator.choices(range(VOCABULARY), k=plain + nodes)
        return Chunk(tokens, start, [own_blocks], min(len(tokens), nodes + 1), parents=parents)

    start = generator.randint(36, 47)
    long, fresh = blocks[:15], blocks[15:]
    mixed = [chunk(start, long, prefill, 0)._replace(outputs=prefill), chunk(0, fresh, 3, 4)]
    # The second replays the graph of the first. Alone, a token has its context split.
    checks = [[chunk(start, long, 2, 5)], [chunk(start, long, 1, 4)], [chunk(start, long, 1, 0)]]
    checks.insert(1, [chunk(start, long, 2, 4), chunk(3, fresh, 1, 0)._replace(outputs=0)])
    seen = seen_by([step[0] for step in (mixed, *checks)], sparsity, window)
    history = [generator.randrange(VOCABULARY) if position in seen else POISON for position in range(start)]
    first = Chunk(history, 0, [list(long)], 0)
    for index in set(range(start // BLOCK_TOKENS)) - {position // BLOCK_TOKENS for position in seen}:
        long[index] = FREED
    build = attending(dtype, cache_dtype, window, (0.3 * (seed % 2), 0.05 * (seed % 2)), 2.0 * (seed % 3) or None)
    capacity = replace(CAPACITY, sparsity=sparsity, groups=CacheGroups((window and Reach(0, window),)))
    results = run_on_both(build, [[first], mixed, *checks], dtype, gpu_of(processors=3), capacity)
    assert_same(*results, dtype, cache_dtype)


def test_a_step_uploads_only_the_blocks_within_a_window():
    capacity = replace(CAPACITY, groups=CacheGroups((Reach(0, 32), None)))
    chunks = [Chunk([0], 1599, [[FREED] * 98 + [7, 8], list(range(100, 200))], 1), Chunk([0], 3, [[5], [6]], 1)]
    shape = Shape.of(chunks)._replace(tokens=4, outputs=4, singles=4)
    windowed, full = Batch.of(tables_of(chunks, shape, capacity), shape, capacity).tokens
    assert windowed.blocks.tolist() == [7, 8, 5, *range(100, 200), 6]
    assert windowed.blocks[windowed.tables + np.array([98, 0, 0, 0])].tolist() == [7, 5, 5, 5]
    assert full.blocks[full.tables].tolist() == [100, 6, 6, 6]
    assert windowed.slots.tolist() == [8 * BLOCK_TOKENS + 15, 5 * BLOCK_TOKENS + 3, -1, -1]


@pytest.mark.parametrize("cache_dtype", ["float32", "int8"])
def test_blocks_are_copied_in_the_order_of_the_chunks(cache_dtype):
    generator = random.Random(0)

    def going_on(*copies):
        return [
            Chunk([generator.randrange(VOCABULARY)], 2, [[target]], 1, copies=((source, target),))
            for source, target in copies
        ]

    filling = [Chunk(generator.choices(range(VOCABULARY), k=2), 0, [[block]], 0) for block in (0, 1, 29)]
    steps = [filling, going_on((0, 5), (0, 6), (29, 7)), going_on((1, 8), (8, 9), (29, 1))]
    assert_same(*run_on_both(attending("float32", cache_dtype), steps, "float32"), "float32", cache_dtype)


def test_given_vectors_are_shared_back_and_steps_of_one_bucket_share_a_graph():
    backend, generator = CudaBackend(gpu_of(), Alone(), "float32", CAPACITY), np.random.default_rng(0)
    weights = generator.normal(size=(VOCABULARY, 3)).astype(np.float32)
    table = backend.matrix(weights.shape, [weights], None)

    def forward(ops):
        x = ops.add(ops.embed(table, 0), ops.given(3))
        ops.share(ops.join(x, ops.given(3)))
        return ops.reduce(ops.keep_outputs(x))

    steps = backend.prepare(forward, [range(3)], 0)

    def graphs():
        return sum(isinstance(key, Shape) for key in steps.graphs.replays)

    def new_graphs(*sizes, start=5, token=None, has_vectors=True):
        chunks, rows, wanted, before = [], [], [], graphs()
        for index, (count, outputs) in enumerate(sizes):
            tokens, vectors = generator.integers(VOCABULARY, size=count), generator.random((count, 3), np.float32)
            is_given = has_vectors and index != 1
            ids = [token] * count if token else tokens.tolist()
            chunks.append(Chunk(ids, start, [[0, 1]], outputs, vectors=vectors if is_given else None))
            rows.append(np.hstack([weights[tokens] * (not token) + vectors * is_given, vectors * is_given]))
            wanted.append(rows[-1][count - outputs :, :3])
        queued = steps.run(chunks, picks=[Pick()] * sum(outputs for _, outputs in sizes))
        assert queued.tokens() == np.vstack(wanted).argmax(1).tolist()
        np.testing.assert_array_equal(queued.logits.cpu(), np.vstack(wanted))
        np.testing.assert_array_equal(queued.states[-1].cpu(), np.vstack(rows))
        return graphs() - before

    assert [new_graphs((2, 2), (1, 1)), new_graphs((1, 1), (1, 1), (2, 2)), new_graphs((4, 4))] == [0, 1, 0]
    assert [new_graphs((2, 1), (2, 2)), new_graphs((1, 0), (3, 3))] == [0, 1]  # padded, all four rows are outputs
    assert [new_graphs((3, 3), has_vectors=False), new_graphs((4, 4), has_vectors=False)] == [0, 1]
    assert [new_graphs((17, 1), start=0), new_graphs((1, 1), (20, 1)), new_graphs((15, 0), (16, 2))] == [0, 1, 0]
    assert [new_graphs((1, 1), token=NO_TOKEN) for _ in range(2)] == [0, 0]


def test_one_graph_serves_prompts_beside_any_few_sequences_that_decode():
    generator = random.Random(0)

    def chunk(start, block, count, outputs=1):
        return Chunk(generator.choices(range(VOCABULARY), k=count), start, [[block, block + 1]], outputs)

    steps = [
        [chunk(0, 0, 20), chunk(0, 2, 3), chunk(0, 4, 2)],
        [chunk(20, 0, 1), chunk(0, 6, 18)],
        [chunk(0, 8, 29), chunk(21, 0, 1), chunk(3, 2, 2, 2)],  # with no padding
        [chunk(2, 4, 17, 0), chunk(18, 6, 1)],
    ]
    assert len({Buckets(CAPACITY).padded(Shape.of(step)) for step in steps}) == 1
    assert_same(*run_on_both(attending("float32", "float32"), steps, "float32", gpu_of(processors=40)))


@pytest.mark.parametrize("seed", range(8))
def test_any_step_fits_its_bucket_and_the_buffer(seed):
    generator = random.Random(seed)
    sizes = generator.choice([(2048, 256), (12, 12), (700, 3), (40, 64)])
    sparsity = generator.choice([None, Sparsity(generator.choice([1, 5, 200]), 1, 1, 1)])
    capacity = Capacity(*sizes, 99, context=1100, sparsity=sparsity, state_slots=seed % 2)
    buckets = Buckets(capacity)
    for _ in range(30):
        chunks, left, longest = [], generator.randint(1, buckets.most_tokens), generator.choice([1, 3, 40, 999])
        while left and len(chunks) <= capacity.step_outputs:
            count, outputs = generator.randint(1, min(left, longest)), int(len(chunks) < capacity.step_outputs)
            start, segments = generator.choice([0, 67]), (Segment(count, 0, 0),)
            chunks.append(Chunk([0] * count, start, [list(range(69))], outputs, segments=segments))
            left -= count
        real = Shape.of(chunks, sparsity)
        shape = buckets.padded(real)
        tables = tables_of(chunks, shape, capacity)
        alone = tables_of([Chunk([0], 0, [[0]], 1, segments=(Segment(1, 0, 0),))], shape, capacity)
        assert list(map(len, tables[:-1])) == list(map(len, alone[:-1]))
        assert sum(map(len, tables)) <= most_items(max(sizes), capacity)
        batch = Batch.of(tables, shape, capacity)
        runs = np.concatenate([batch.singles, batch.tiles]).reshape(-1, 2)
        attending = sorted(token for first, count in runs for token in range(first, first + count))
        assert attending == list(range(real.tokens if batch.has_idle_tokens else shape.tokens))
        assert shape.tokens - real.tokens <= MOST_PADDING
