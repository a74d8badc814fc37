"""Attention over a cache that is split by position, with threads as ranks, against the unsplit reference."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest

from shardwise.backends.interface import FREED, Attention, Chunk, HeadShare, Norm, Rotary
from shardwise.backends.sparsity import Sparsity
from support.cuda import BACKENDS, CAPACITY, backend_named, runner_of
from support.meeting import Meeting

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
VOCABULARY, DIM = 50, 6
POISON = VOCABULARY - 1  # a token whose key is NaN


@dataclass
class Layer:
    cuts: tuple[int, ...] = (0, 1, 3)  # between the ranks' heads
    starts: tuple[int, ...] = (0, 2, 3)
    cache_dtype: str = "float32"
    window: int | None = None
    sparsity: Sparsity | None = None
    has_extras: bool = False

    @property
    def ranks(self):
        return len(self.cuts) - 1

    def share(self, rank):
        heads, groups = range(*self.cuts[rank : rank + 2]), list(enumerate(pairwise(self.starts)))
        read = [index for index, group in groups if set(range(*group)) & set(heads)]
        given = [index for index, (first, _) in groups if first in heads]
        return HeadShare(rank, heads, *(range(each[0], each[-1] + 1) if each else range(0) for each in (read, given)))

    def build(self, share):
        heads, kv_heads = self.starts[-1], len(self.starts) - 1
        table = np.random.default_rng(0).normal(size=(VOCABULARY, heads + 2 * kv_heads, DIM)).astype(np.float32)
        table[POISON, heads : heads + kv_heads] = np.nan
        if share:
            own = [*share.heads, *(heads + half + each for half in (0, kv_heads) for each in share.kv_heads)]
            table = table[:, own]
        slopes = tuple(self.has_extras * head / 16 for head in range(heads))
        norm = Norm(np.linspace(0.5, 2, DIM, dtype=np.float32), None, 1e-5, False) if self.has_extras else None
        options = Rotary((1.0, 0.1), 1.1, False, (0.3, 0.01), 40), 0.4, 2.0 * self.has_extras or None, self.window

        def build(backend, _):
            words = backend.matrix((VOCABULARY, table[0].size), [table.reshape(VOCABULARY, -1)], None)
            cache = backend.cache(kv_heads, DIM, self.cache_dtype)
            attention = Attention(cache, DIM, self.starts, slopes, *options, norm, norm, share)

            def forward(ops):
                ops.share(mixed := ops.attend(ops.embed(words, 0), attention))
                return ops.keep_outputs(mixed)

            return forward

        return build

    def split(self, name, steps, threads=1):
        capacity, meeting = replace(CAPACITY, sparsity=self.sparsity, spread=self.ranks), Meeting(self.ranks)

        def work(rank, group):
            run = runner_of(backend_named(name, capacity, group, threads=threads), self.build(self.share(rank)))
            return np.vstack([run(chunks, False)[1][0] for chunks in steps])

        return np.hstack(meeting.run(work))

    def unsplit(self, steps):
        """Each block becomes `ranks` ordinary ones."""

        def narrowed(chunk):
            blocks = [b if b == FREED else b * self.ranks + part for b in chunk.tables[0] for part in range(self.ranks)]
            return chunk._replace(tables=[blocks])

        capacity = replace(CAPACITY, sparsity=self.sparsity, cache_blocks=CAPACITY.cache_blocks * self.ranks)
        run = runner_of(backend_named("reference", capacity), self.build(None))
        return np.vstack([run(list(map(narrowed, chunks)), False)[1][0] for chunks in steps])

    def steps(self, seed, sizes):
        """`sizes` has, for each step and sequence, how many plain tokens and nodes of a tree it adds."""
        generator, starts, steps = random.Random(seed), [0, 0], []
        blocks = generator.sample(range(30), 30)
        for step in sizes:
            steps.append([])
            for index, (plain, nodes) in enumerate(step):
                parents = tuple(generator.randint(max(-1, node - 3), node - 1) for node in range(nodes))
                tokens, start = generator.choices(range(POISON), k=plain + nodes), starts[index]
                chunk = Chunk(tokens, start, [blocks[index::2]], 1, start + plain, parents=parents)
                steps[-1].append(self._with_freed_blocks(chunk))
                starts[index] += plain
        return steps

    def _with_freed_blocks(self, chunk):
        positions, size = chunk.positions(), 16 * self.ranks
        spans = self.sparsity.spans(positions) if self.sparsity else [[(0, each + 1)] for each in positions]
        seen = {
            each // size
            for position, own in zip(positions, spans, strict=True)
            for start, stop in own
            for each in range(max(start, position + 1 - (self.window or 999)), stop)
        }
        blocks = [b if i in seen or i >= chunk.start // size else FREED for i, b in enumerate(chunk.tables[0])]
        return chunk._replace(tables=[blocks])

    def assert_matches(self, name, steps):
        errors = np.abs(self.split(name, steps) - self.unsplit(steps))
        # A key near a tie may round the other way in a narrow cache.
        assert errors.max() < (2e-5 if self.cache_dtype == "float32" else 0.08)
        assert errors.mean() < 1e-5


def random_layer(seed):
    generator = random.Random(seed)
    starts = generator.choice([(0, 1), (0, 2, 5, 6), (0, 7)])
    cuts = (0, *sorted(generator.choices(range(starts[-1] + 1), k=1 + seed % 3)), starts[-1])
    patterns = [None, Sparsity(1, 21, 3), Sparsity(7, 2, 1, 3, seed=5), None, Sparsity(1, 1), Sparsity(32, 1, 0, 1)]
    cache_dtype, window = ["float32", "int8", "float32", "fp8", "bfloat16"][seed % 5], [None, 3, None, 70][seed % 4]
    return Layer(cuts, starts, cache_dtype, window, patterns[seed // 2 % 6], generator.random() < 0.5)


LONG = [((0, 9), (37, 0)), ((90, 5), (1, 63)), ((1, 0), (100, 0)), ((67, 0), (0, 20)), ((1, 30), (1, 2))]


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("seed", range(12))
def test_every_option_on_the_host(name, seed):
    layer = random_layer(seed)
    layer.assert_matches(name, layer.steps(seed, LONG))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer",
    [
        Layer((0, 1, 2), (0, 2), has_extras=True),
        Layer((0, 0, 1, 1), (0, 1), "int8", window=5),
        Layer((0, 1, 1), (0, 1), window=25, sparsity=Sparsity(9, 1, 1, 1)),
    ],
)
def test_every_option_on_cuda(layer):
    layer.assert_matches("cuda", layer.steps(1, [((44, 0), (1, 0)), ((1, 7),), ((1, 0),)]))


@pytest.mark.parametrize("seed", range(6))
def test_on_cpu_the_bits_are_the_same_in_any_batch_blocks_and_threads(seed):
    layer, tokens = random_layer(seed), random.Random(seed).choices(range(POISON), k=110)
    together = layer.split("cpu", [[Chunk([1, 2], 0, [[9]], 1), Chunk(tokens, 0, [[4, 2, 7, 0]], 1)]], threads=3)
    steps = [[Chunk(tokens[a:b], a, [[1, 2, 3, 4]], 1)] for a, b in pairwise([0, 1, 15, 18, 47, 48, 49, 109, 110])]
    np.testing.assert_array_equal(layer.split("cpu", steps), together[2:])


@pytest.mark.parametrize("name", BACKENDS)
def test_a_copied_block_goes_on_and_a_nan_on_one_rank_reaches_all(name):
    layer, prompt = Layer((0, 1, 2), (0, 2)), list(range(18))
    forks = [Chunk([7], 18, [[5, 9]], 1, copies=((2, 5),)), Chunk([POISON, 8], 18, [[2, 9]], 1)]
    ours = layer.split(name, [[Chunk(prompt, 0, [[2]], 0)], forks])
    np.testing.assert_allclose(ours[:19], layer.unsplit([[Chunk([*prompt, 7], 0, [[0]], 1)]]), atol=1e-5)
    assert np.isnan(ours[19:]).all()


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([1], 32, [[0]], 1), "does not fit"),
        (Chunk([1], 32, [[0, FREED]], 1), "writes to a freed"),
        (Chunk([1], 33, [[FREED, 1]], 1), "attends to a freed"),
    ],
)
def test_on_cpu_a_chunk_that_would_reach_outside_its_blocks_is_refused(chunk, message):
    with pytest.raises(ValueError, match=message):
        Layer(window=3).split("cpu", [[chunk]])


@pytest.mark.parametrize("name", BACKENDS)
def test_a_split_cache_without_a_share_is_refused(name):
    with pytest.raises(ValueError, match="does not fit these heads"):
        runner_of(backend_named(name, replace(CAPACITY, spread=2)), Layer().build(None))(
            [Chunk([1], 0, [[0]], 1)], False
        )
