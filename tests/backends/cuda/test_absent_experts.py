"""Experts that other ranks hold whole, and which so have no width on this one."""

import numpy as np
import pytest

from shardwise.backends.interface import Activation, Mlp, Projection, Routing
from shardwise.quantization.tensors import Arrangement
from support.backends import VOCABULARY, held, steps_of
from support.cuda import BACKENDS, backend_named, runner_of
from support.quantized import random_matrix

pytestmark = pytest.mark.slow

WIDTH, INNER = 20, 17


def holding(own, kind):
    def build(backend, matrix):
        generator = np.random.default_rng(0)

        def weight(is_own, shape):
            tensor = kind and random_matrix(generator, kind, *shape)[0]
            whole = held(backend, tensor) if kind else matrix(*shape)  # every rank draws the same numbers
            if is_own:
                return whole
            if not kind:
                return backend.matrix(tuple(size * (size != INNER) for size in shape), [], None)
            if shape[0] == INNER:
                return backend.quantized_matrix(0, tensor.quant_format, tensor.arrange((range(WIDTH),)), [], None)
            nothing = np.zeros(0, np.int32)
            return backend.quantized_matrix(WIDTH, tensor.quant_format, Arrangement(*[nothing] * 3, None), [], None)

        table, routing, experts = matrix(VOCABULARY, WIDTH, scale=1), matrix(VOCABULARY, 4, scale=1), []
        for index in range(4):
            up, gate, down = (weight(index in own, shape) for shape in [(INNER, WIDTH)] * 2 + [(WIDTH, INNER)])
            experts.append(Mlp(Projection(up, gate, Activation("silu")), Projection(down)))

        def forward(ops):
            ops.share(x := ops.experts(ops.embed(table, 0), ops.embed(routing, 0), experts, Routing(2)))
            return ops.keep_outputs(x)

        return forward

    return build


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("kind", [None, "int4"])
def test_the_ranks_experts_add_up_to_all_of_them(name, kind):
    def results(name, own):
        run = runner_of(backend_named(name, threads=3), holding(own, kind))
        return np.concatenate([run(chunks, False)[1][0] for chunks in steps])

    steps = steps_of(1, 4 if name == "cuda" else 60)
    total = sum(results(name, own) for own in [(1, 3), (), (0, 2)])
    np.testing.assert_allclose(total, results("reference", range(4)), atol=1e-5)
