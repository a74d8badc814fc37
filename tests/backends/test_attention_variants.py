"""Sinks, chunks, images, scaled queries, wide heads and shared caches on each backend, against NumPy."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from shardwise.backends.interface import Attention, Chunk, HeadShare, Norm, QueryScaling, Rotary
from shardwise.backends.sparsity import Sparsity
from support.backends import run_on_both, steps_of
from support.cuda import CAPACITY, backend_named, runner_of
from support.meeting import Meeting

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DIM, HEADS, STARTS = 12, 3, (0, 2, 3)
TABLE = np.random.default_rng(0).normal(size=(50, HEADS + 4, DIM)).astype(np.float32)  # queries, keys and values
ROTARY, SCALING, SINKS = Rotary((1.0, 0.3, 0.1), axes=(2, 0, 1)), QueryScaling(0.4, 7, 1), (0.5, -1.0, 3.0)
SHARES = [HeadShare(0, range(1), range(1), range(1)), HeadShare(1, range(1, 3), range(2), range(1, 2))]


@dataclass
class Layers:
    """The second has the first one's queries and cache, so it must give the same for the tokens that get logits."""

    window: int | None = None
    is_aligned: bool = False
    two_way: bool = True
    ranks: int = 1
    cache_dtype: str = "float32"
    sparsity: Sparsity | None = None

    def run(self, name, steps):
        capacity = replace(CAPACITY, spread=self.ranks, sparsity=self.sparsity)

        def work(rank, group):
            share = SHARES[rank] if self.ranks > 1 else None
            run = runner_of(backend_named(name, capacity, group, threads=2), lambda b, _: self._forward(b, share))
            return [np.vstack(each) for each in zip(*(run(chunks, True).states for chunks in steps), strict=True)]

        return [np.hstack(each) for each in zip(*Meeting(self.ranks).run(work), strict=True)]

    def _forward(self, backend, share):
        heads, kv_heads = (share.heads, share.kv_heads) if share else (range(HEADS), range(2))
        table = TABLE[:, [*heads, *(HEADS + half + each for half in (0, 2) for each in kv_heads)]].reshape(50, -1)
        words, cache = backend.matrix(table.shape, [table], None), backend.cache(5, DIM // 2, self.cache_dtype)
        first = Attention(
            *(cache.widened(DIM), DIM, STARTS, (0.0,) * HEADS, ROTARY, 0.3, None, self.window, None, None, share),
            is_window_aligned=self.is_aligned,
            two_way=self.two_way,
            value_norm=Norm(None, None, 0.1, centered=False),
            query_scaling=SCALING,
            sinks=SINKS,
        )
        second = replace(first, stores=False)

        def forward(ops):
            ops.share(ops.attend(ops.embed(words, 0), first))
            queries = ops.keep_outputs(ops.columns(ops.embed(words, 0), range(len(heads) * DIM)))
            ops.capture(mixed := ops.attend(queries, second))
            return mixed

        return forward

    def expected(self, steps):
        texts, outputs, rows = {}, [], []
        for chunk in (chunk for step in steps for chunk in step):
            given = [] if chunk.coordinates is None else list(chunk.coordinates)
            places = given + [np.full(3, position + chunk.shift) for position in chunk.positions()[len(given) :]]
            own, plain = list(map(_rotated, chunk.tokens, places)), len(chunk.tokens) - len(chunk.parents)
            text = texts[chunk.request] = texts.get(chunk.request, []) + own[:plain]
            branches = [text] * plain
            for parent, token in zip(chunk.parents, own[plain:], strict=True):
                branches.append([*(text if parent < 0 else branches[plain + parent]), token])
            rows += [self._mixed(*each, chunk.images) for each in zip(branches, chunk.positions(), strict=True)]
            outputs += rows[len(rows) - chunk.outputs :]
        return np.array(outputs), np.array(rows)

    def _mixed(self, text, position, images):
        window = self.window or 999
        first = position // window * window if self.is_aligned else max(0, position + 1 - window)
        seen = list(range(first, position + 1))
        if self.sparsity:
            seen = [each for each in seen if any(a <= each < b for a, b in self.sparsity.spans([position])[0])]
        seen += [each for a, b in images if a <= position < b and self.two_way for each in range(position + 1, b)]
        heads, context = [], np.array(text)[seen]
        for head, kv_head in enumerate((0, 0, 1)):
            query = text[position][head] * (1 + 0.4 * np.log1p((position + 1) // 7))
            weights, values = np.exp(0.3 * context[:, HEADS + kv_head] @ query), context[:, HEADS + 2 + kv_head]
            values = values / np.sqrt((values**2).mean(1, keepdims=True) + 0.1)
            heads.append(weights @ values / (weights.sum() + np.exp(SINKS[head])))
        return np.concatenate(heads)


def _rotated(token, coordinates):
    heads = TABLE[token].astype(np.float64)
    turned = (heads[:-2, :3] + 1j * heads[:-2, 3:6]) * np.exp(1j * coordinates[[2, 0, 1]] * ROTARY.frequencies)
    heads[:-2, :6] = np.hstack([turned.real, turned.imag])
    return heads


def steps():
    generator = random.Random(0)

    def chunk(request, start, count, outputs, given=0, **fields):
        coordinates = np.array(generator.choices(range(30), k=3 * given), np.int32).reshape(-1, 3) if given else None
        tokens, blocks = generator.choices(range(50), k=count), [[9, 2, 5, 0], [1, 7, 3, 4]][request]
        return Chunk(tokens, start, [blocks], outputs, request=request, coordinates=coordinates, **fields)

    return [
        [chunk(0, 0, 38, 0, given=38, images=((2, 6), (11, 35)))],
        [chunk(1, 0, 3, 2), chunk(0, 38, 9, 6, 3, shift=-9, images=((36, 41),), parents=(-1, -1, 0, 1))],
        [chunk(0, 43, 1, 1, shift=-9), chunk(1, 3, 1, 1)],
    ]


LAYERS = {
    "whole": Layers(),
    "chunks-split": Layers(10, is_aligned=True, ranks=2),
    "chunks-causal-int8": Layers(10, is_aligned=True, two_way=False, cache_dtype="int8"),
    "window-sparse": Layers(20, sparsity=Sparsity(1, 5, 3)),
    "window-split-fp8": Layers(4, ranks=2, cache_dtype="fp8"),
}


@pytest.mark.parametrize("name", ["cpu", "reference", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.sweep("cpu|reference|whole")
def test_against_numpy(name, layers):
    layers = LAYERS[layers]
    tolerance = {"float32": 2e-5, "int8": 0.03, "fp8": 0.25}[layers.cache_dtype]
    for ours, expected in zip(layers.run(name, steps()), layers.expected(steps()), strict=True):
        np.testing.assert_allclose(ours, expected, atol=tolerance)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_an_image_must_end_within_its_chunk(name):
    run = runner_of(backend_named(name), lambda backend, _: Layers()._forward(backend, None))
    with pytest.raises(ValueError, match="an image does not end"):
        run([Chunk([1, 2], 0, [[0]], 1, images=((1, 3),))])


@pytest.mark.parametrize("dim", [256, 530])
def test_wide_heads_on_the_cpu(dim):
    def build(backend, matrix):
        table, cache = matrix(200, 7 * dim, scale=1), backend.cache(1, dim, "float32")
        attention = Attention(cache, dim, (0, 5), (0.0,) * 5, Rotary(), dim**-0.5, None, 70, None, None)
        return lambda ops: ops.keep_outputs(ops.attend(ops.embed(table, 0), attention))

    np.testing.assert_allclose(*run_on_both(build, steps_of(100), "float32"), atol=2e-5)
