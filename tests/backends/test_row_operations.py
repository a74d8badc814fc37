"""Gates, scales and group norms on each backend, against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

from shardwise.backends.interface import Activation, Chunk, GroupNorm, NormGroup
from shardwise.models.layers.group_norm import load_group_norm, split_group_norm
from shardwise.models.splitter import Splitter
from shardwise.models.weight_specs import NormSpec
from support.cuda import BACKENDS, backend_named, runner_of

X = np.random.default_rng(0).normal(size=(3, 45)).astype(np.float32)
WEIGHT = np.linspace(0.5, 2, 38, dtype=np.float32)


def result_of(backend, operation, dtype="float32"):
    def build(_, matrix):
        table = matrix(5, 1)

        def forward(ops):
            ops.share(operation(ops, ops.given(X.shape[1])))
            return ops.keep_outputs(ops.embed(table, 0))

        return forward

    run = runner_of(backend_named(backend, dtype=dtype, threads=2), build, dtype)
    return run([Chunk([0] * len(X), 0, [[0]], 0, vectors=X)]).states[-1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gate", [range(20, 39), range(44, 45)])
def test_a_gate_for_each_column_or_for_the_row(backend, gate):
    def operation(ops, x):
        return ops.multiply(ops.scale(ops.columns(x, range(1, 20)), 0.3), ops.columns(x, gate), Activation("sigmoid"))

    np.testing.assert_allclose(result_of(backend, operation), 0.3 * X[:, 1:20] / (1 + np.exp(-X[:, gate])), rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_split", [False, True])
def test_group_norm(backend, is_split):
    groups = (NormGroup(range(3), range(3), 3), NormGroup(range(3, 38), range(3 + 5 * is_split, 38), 35))
    norm, expected = GroupNorm(groups, WEIGHT, 0.1, is_split), X.copy()
    for own, counted, size in groups:
        expected[:, own] *= WEIGHT[own] / np.sqrt((X[:, counted] ** 2).sum(1, keepdims=True) / size + 0.1)
    np.testing.assert_allclose(result_of(backend, lambda ops, x: ops.group_norm(x, norm)), expected, rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gated_product_may_pass_the_range_of_float16_before_its_norm(backend):
    norm = GroupNorm((NormGroup(range(45), range(45), 45),), np.ones(45, np.float32), 0.1, False)

    def operation(ops, x):
        large = ops.reduce(ops.scale(x, 1000.0))  # a GPU narrows it to the model's dtype
        return ops.group_norm(ops.multiply(large, large), norm)

    expected = X**2 / np.sqrt((X**4).mean(1, keepdims=True))
    np.testing.assert_allclose(result_of(backend, operation, "float16"), expected, rtol=5e-3, atol=1e-4)


def test_ranks_count_each_column_of_a_group_once():
    spec, columns = NormSpec("norm", None, 0.1, centered=False), [range(4), range(0), range(2, 8), range(6, 12)]
    split_group_norm(splitter := Splitter(1, [1] * 4, 0, whole_experts=False), spec, 12, columns)
    counted = [[], []]
    for rank, own in enumerate(columns):
        loader = SimpleNamespace(planned=splitter.tensors, rank=rank, vector=lambda _, own=own: WEIGHT[own])
        norm = load_group_norm(loader, (spec, 6))
        assert norm.is_split
        for found, group in zip(counted, norm.groups, strict=True):
            found += [own[column] for column in group.counted]
    assert counted == [[*range(6)], [*range(6, 12)]]
