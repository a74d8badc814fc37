"""Layers as the stages of a pipeline, each of which is given the rows that the one before it shared."""

from typing import get_args

import numpy as np
import pytest

from shardwise.backends.interface import Activation, Attention, Chunk, Norm, Projection, Rotary
from shardwise.backends.sampling import Pick
from shardwise.models.decoder import Layer
from shardwise.models.layers.attention import SelfAttention
from shardwise.models.layers.mlp import DenseMlp
from shardwise.models.spec import Residual
from support.backends import built
from support.cuda import BACKENDS, backend_named, runner_of

pytestmark = pytest.mark.slow

WIDTH, VOCABULARY = 8, 20
STEPS = [[Chunk([1, 2], 0, [[0]], 0)], [Chunk([3], 2, [[0]], 1)], [Chunk([4], 3, [[0]], 0)]]


def stage(residual, is_first, is_last, layers):
    def build(backend, matrix):
        table, head, square = (
            matrix(VOCABULARY, WIDTH, scale=1),
            Projection(matrix(VOCABULARY, WIDTH)),
            matrix(WIDTH, WIDTH),
        )
        qkv, norm = Projection(matrix(3 * WIDTH, WIDTH)), Norm(None, None, 1e-5, False)
        mlp = DenseMlp(Projection(square, None, Activation("relu")), Projection(square))
        options = WIDTH, (0, 1), (0.0,), Rotary(), 0.3, None, None, None, None
        attentions = [Attention(backend.cache(1, WIDTH, "float32"), *options) for _ in range(layers)]
        own = [Layer(residual, SelfAttention((qkv,), each, mlp.down), mlp, (norm, norm)) for each in attentions]

        def forward(ops):
            x = ops.reduce(ops.embed(table, 0)) if is_first else ops.given(WIDTH)
            for layer in own:
                x = layer.forward(ops, x, last=is_last and layer is own[-1])
                ops.capture(x)
            if is_last:
                return ops.linear(x, head)
            ops.share(x)
            return ops.keep_outputs(x)

        return forward

    return build


def last_runner(name, build):
    backend = backend_named(name)
    if name != "cuda":
        return runner_of(backend, build)
    steps = backend.prepare(built(build, backend, "float32", "float32"), [range(VOCABULARY)], 0)

    def run(chunks, capturing):
        queued = steps.run(chunks, capturing, [Pick()] * chunks[0].outputs)
        return queued.logits.cpu().numpy(), [each.cpu().numpy() for each in queued.states]

    return run


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("residual", get_args(Residual))
def test_stages_give_the_logits_and_captures_of_the_whole(name, residual):
    whole = runner_of(backend_named("reference"), stage(residual, True, True, 2))
    stages = [
        runner_of(backend_named(name), stage(residual, True, False, 0)),
        runner_of(backend_named(name), stage(residual, False, False, 1)),
        last_runner(name, stage(residual, False, True, 1)),
    ]
    capturing = residual in ("parallel", "post_norm")  # the others are replayed on cuda
    for [chunk] in STEPS:
        expected, captures = whole([chunk], capturing), []
        for run in stages[:-1]:
            *captured, shared = run([chunk], capturing)[1]
            chunk, captures = chunk._replace(vectors=shared), captures + captured
        logits, captured = stages[-1]([chunk], capturing)
        for ours, theirs in zip([logits, *captures, *captured], [expected[0], *expected[1]], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
