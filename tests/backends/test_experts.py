"""Each way of routing, on each backend."""

from dataclasses import replace

import numpy as np
import pytest

from shardwise.backends.interface import Activation, Chunk, Mlp, Projection, Routing
from support.backends import VOCABULARY, held, on_cpu
from support.cuda import BACKENDS, backend_named, runner_of
from support.quantized import random_matrix

EXPERTS, WIDTH, INNER = 9, 50, 37
BIAS, SCALES = np.random.default_rng(0).normal(0, 0.3, (2, EXPERTS)).astype(np.float32)
SIGMOID = Routing(3, "sigmoid")
ROUTINGS = {
    "grouped": replace(SIGMOID, epsilon=0.1, scale=2.5, groups=3, chosen_groups=2, correction_bias=BIAS),
    "corrected": replace(SIGMOID, renormalize=False, correction_bias=BIAS),
    "inputs": replace(SIGMOID, renormalize=False, weighs_inputs=True),
    "scaled": Routing(2, renormalize=False, expert_scales=SCALES),
}


def mixture(routing, kind=None):
    def build(backend, matrix):
        generator = np.random.default_rng(0)

        def weight(*shape):
            return held(backend, random_matrix(generator, kind, *shape)[0]) if kind else matrix(*shape, bias=True)

        table, logits = matrix(VOCABULARY, WIDTH, scale=1), matrix(VOCABULARY, EXPERTS, scale=1)
        swiglu = Activation("clamped_swiglu", (1.702, 0.8))
        experts = [
            Mlp(Projection(weight(INNER, WIDTH), weight(INNER, WIDTH), swiglu), Projection(weight(WIDTH, INNER)))
            for _ in range(EXPERTS)
        ]

        def forward(ops):
            ops.share(x := ops.experts(ops.embed(table, 0), ops.embed(logits, 0), experts, routing))
            return ops.keep_outputs(x)

        return forward

    return build


def results(run, tokens):
    return run([Chunk(list(tokens), 0, [list(range(13))], 0)], False)[1][0].copy()


@pytest.mark.parametrize("name", [each for each in BACKENDS if each != "reference"])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.sweep("-cpu|grouped")
def test_routing_and_biases(routing, name):
    ours, theirs = (
        runner_of(backend_named(each, threads=3), mixture(ROUTINGS[routing])) for each in (name, "reference")
    )
    for tokens in (range(1), range(5 if name == "cuda" else 200)):
        np.testing.assert_allclose(results(ours, tokens), results(theirs, tokens), atol=2e-5)


@pytest.mark.parametrize("name", BACKENDS)
def test_the_lower_expert_and_the_lower_group_win_a_tie(name):
    """Ranks that broke a tie differently would add up parts of different experts."""

    def build(backend, matrix):
        zeros = backend.matrix((1, 9), [np.zeros((1, 9), np.float32)], None)
        picks = (backend.matrix((9, 1), [row[:, None].copy()], None) for row in np.eye(9, dtype=np.float32))
        up = Projection(backend.matrix((1, 9), [np.ones((1, 9), np.float32)], np.ones(1, np.float32)))
        experts = [Mlp(up, Projection(each)) for each in picks]
        routing = Routing(4, "sigmoid", groups=3, chosen_groups=2, correction_bias=np.zeros(9, np.float32))

        def forward(ops):
            ops.share(x := ops.experts(ops.embed(zeros, 0), ops.embed(zeros, 0), experts, routing))
            return ops.keep_outputs(x)

        return forward

    np.testing.assert_allclose(results(runner_of(backend_named(name), build), [0]), [[0.25] * 4 + [0] * 5])


@pytest.mark.parametrize("kind", [None, "int4"])
def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_threads(kind):
    build = mixture(Routing(7), kind)  # so that an expert has more rows than it multiplies at once
    together = results(on_cpu(build, "bfloat16", threads=1), range(200))
    for threads in (2, 5):
        run = on_cpu(build, "bfloat16", threads)
        for tokens in (range(200), range(7, 8), range(20, 24), range(30, 50)):
            np.testing.assert_array_equal(results(run, tokens), together[tokens])
