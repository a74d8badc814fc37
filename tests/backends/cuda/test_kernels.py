"""Each Triton kernel against the reference backend, at odd sizes."""

import random

import numpy as np
import pytest

from shardwise.backends.interface import Activation, Attention, Chunk, Mlp, Norm, Projection, Rotary, Routing
from shardwise.backends.reference.activations import FUNCTIONS
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.rounding import quantize
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import MODEL_DTYPES, convert
from support.backends import VOCABULARY, held, steps_of
from support.cuda import gpu_of, run_on_both
from support.quantized import KINDS, random_matrix

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ROUNDING = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


def assert_near(ours, theirs, dtype, slack=1):
    error, size, allowed = np.abs(ours - theirs), np.abs(theirs), ROUNDING[dtype] * slack
    assert error.mean() <= allowed * size.mean()
    assert error.max() <= 2 * allowed * size.max()


@pytest.mark.parametrize("seed", range(6))
def test_dense_linear(seed):
    inputs, outputs = [(1, 15), (17, 1), (63, 49), (257, 30), (2100, 9), (5, 1100)][seed]
    dtype = MODEL_DTYPES[seed % 3]

    def build(_, matrix):
        table, up = matrix(VOCABULARY, inputs, scale=1), matrix(outputs, inputs, seed % 2)
        gated = Projection(up, matrix(outputs, inputs, seed < 4), Activation("silu"))
        return lambda ops: ops.join(*(ops.linear(ops.embed(table, 0), each) for each in (gated, Projection(up))))

    assert_near(*run_on_both(build, steps_of(1, 3), dtype, gpu_of(processors=1 if outputs > 99 else 8)), dtype)


def test_a_routers_logits_are_not_rounded():
    def build(_, matrix):
        table, router = matrix(VOCABULARY, 70, scale=1), Projection(matrix(9, 70), gives_float32=True)
        return lambda ops: ops.linear(ops.embed(table, 0), router)

    assert_near(*run_on_both(build, steps_of(1, 19), "bfloat16"), "float32")


@pytest.mark.sweep("[04]-int8|[23]-int4|3-(fp8|lut4)|1-(.*fp|int[56]|i?q)")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_quantized_linear_on_a_slice_with_a_gate_of_another_layout(seed, kind, monkeypatch):
    monkeypatch.setattr("shardwise.backends.cuda.matrices._FEW_TOKENS", 18)
    inputs, outputs, first = [(1, 15, 0), (17, 1, 32), (64, 70, 0), (257, 9, 45), (2100, 3, 0), (96, 33, 45)][seed]
    dtype = MODEL_DTYPES[seed % 3]

    def build(backend, _):
        generator = np.random.default_rng([seed, KINDS.index(kind)])
        table = held(backend, random_matrix(generator, kind, 20, inputs)[0])
        up, gate = (
            held(
                backend,
                random_matrix(generator, each, outputs, first + inputs + 3)[0],
                (range(first, first + inputs),),
                generator.random(outputs, np.float32) if seed % 2 else None,
            )
            for each in (kind, KINDS[seed % 3])
        )
        return lambda ops: ops.linear(ops.embed(table, 0, scale=inputs**0.5), Projection(up, gate, Activation("tanh")))

    sizes = [1, 2, 17, 19] if seed in (2, 5) else [1, 2]
    assert_near(*run_on_both(build, steps_of(*sizes), dtype), dtype, slack=2)


@pytest.mark.sweep("^(1|20)-bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tokens", [1, 2, 20, 40, 100])
def test_matrices_of_different_formats_share_a_launch_that_splits_their_inputs(tokens, dtype):
    def build(backend, matrix):
        generator, table = np.random.default_rng(0), matrix(VOCABULARY, 650, scale=1)
        parts = [
            Projection(held(backend, random_matrix(generator, kind, rows, 650)[0], bias=bias))
            for kind, rows, bias in [("lut4", 9, None), ("int8", 1, np.ones(1, np.float32)), ("int5", 5, None)]
        ]
        return lambda ops: ops.linears(ops.embed(table, 0), parts)

    assert_near(*run_on_both(build, steps_of(tokens), dtype), dtype, slack=2)


@pytest.mark.parametrize(("size", "outlier"), [(1, 100), (1e-9, 1), (1e9, 1), (1, np.inf), (1, np.nan)])
def test_one_tokens_product_in_integers_at_any_size_and_beside_an_outlier(size, outlier):
    generator = np.random.default_rng(0)
    inputs, weights = (generator.normal(size=(rows, 64)).astype(np.float32) for rows in (VOCABULARY, 8))
    inputs[:, 3], weights[:, 3] = outlier, 0  # so that it does not hide the others' errors
    inputs = convert(convert(inputs * size, "bfloat16"), "float32")

    def build(backend, _):
        table = backend.matrix(inputs.shape, [inputs], None, "float32")
        quant_format, whole = QuantFormat("int8"), Arrangement(np.arange(64), np.arange(64), np.arange(2), None)
        matrix = backend.quantized_matrix(8, quant_format, whole, [quantize(weights, "int8")], None)
        return lambda ops: ops.linear(ops.embed(table, 0), Projection(matrix))

    ours, theirs = run_on_both(build, steps_of(1), "bfloat16")
    if np.isfinite(outlier):
        assert_near(ours, theirs, "bfloat16", slack=0.5)
    else:
        assert not np.isfinite(ours).any()


def test_many_tokens_widen_a_quantized_matrix_in_pieces(monkeypatch):
    monkeypatch.setattr("shardwise.backends.cuda.matrices._WIDENED_ITEMS", 1)

    def build(backend, matrix):
        table, weight = matrix(VOCABULARY, 5), held(backend, random_matrix(np.random.default_rng(0), "int4", 260, 5)[0])
        return lambda ops: ops.linear(ops.embed(table, 0), Projection(weight))

    assert_near(*run_on_both(build, steps_of(2), "float16", gpu_of(capability=75)), "float16")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activation_over_a_wide_range(function):
    parameters = {"leaky_relu": (0.2,), "soft_cap": (5.0,), "xielu": (0.3, -0.4, 0.5, -1e-6)}.get(function, ())
    parameters = (1.702, 7.0) if function == "clamped_swiglu" else parameters

    def build(_, matrix):
        table = matrix(VOCABULARY, 1, scale=1)
        projection = Projection(matrix(1000, 1, scale=20), None, Activation(function, parameters))
        return lambda ops: ops.linear(ops.embed(table, 0), projection)

    np.testing.assert_allclose(*run_on_both(build, steps_of(4), "float32"), atol=3e-6, rtol=3e-6)


@pytest.mark.parametrize("seed", range(6))
def test_sums_and_norms(seed):
    width, dtype = [1, 7, 64, 300, 1025, 33][seed], MODEL_DTYPES[seed % 3]
    weight, bias = np.random.default_rng(seed).normal(size=(2, width)).astype(np.float32)
    norm = Norm(weight if seed != 3 else None, bias if seed % 2 else None, 0.01, centered=seed in (1, 3, 4))

    def build(_, matrix):
        words, places = matrix(5, width, scale=1), matrix(VOCABULARY, width, scale=1)

        def forward(ops):
            x = ops.add(ops.embed(words, 1, scale=2.0), ops.embed(places, -2, by_position=True))
            return ops.norm(ops.keep_outputs(ops.add(x, ops.norm(ops.norm(x, norm), norm))), norm)

        return forward

    steps = [[Chunk([0, 1, 5, 6, 3], 2, [[0]], 3), Chunk([2], 9, [[1]], 0)], [Chunk([1, 2], 0, [[0]], 0)]]
    assert_near(*run_on_both(build, steps, dtype), dtype)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dim", "starts", "window"),
    [
        ("float32", "float32", 2, (0, 1), None),
        ("float32", "int8", 10, (0, 1), 19),
        ("float32", "fp8", 24, (0, 1), 1),
        ("float32", "bfloat16", 64, (0, 1), 7),
        ("float16", "float16", 80, (0, 2, 5, 6), 7),
        ("float16", "fp8", 256, (0, 2), None),
        ("bfloat16", "bfloat16", 128, (0, 19), None),
        ("bfloat16", "float32", 6, tuple(range(10)), 19),
        ("bfloat16", "int8", 32, (0, 2), 70),
    ],
)
@pytest.mark.sweep("starts[148]")
def test_attention_over_scattered_blocks(dtype, cache_dtype, dim, starts, window):
    generator = random.Random(dim)
    slopes = tuple(generator.random() * (dim in (2, 24, 80)) for _ in range(starts[-1]))
    frequencies = tuple(0.5**i for i in range(dim // 2 if dim > 50 else generator.randint(0, dim // 2)))
    rotary = Rotary(frequencies, 1.1, dim in (10, 80), frequencies[::-1] * (dim == 64), 10)
    norm = Norm(np.linspace(0.5, 2, dim, dtype=np.float32), None, 1e-5, False) if dim in (10, 64, 128) else None
    blocks, steps, lengths = generator.sample(range(30), 30), [], [0, 0, 0]
    for sizes in [(1, 21, 2), (131 if dim in (2, 32) else 3, 1, 1), (1, 1, 1), (1,)]:
        tokens = [generator.choices(range(VOCABULARY), k=size) for size in sizes]
        steps.append([Chunk(t, lengths[i], [blocks[i::3]], len(t), lengths[i] + len(t)) for i, t in enumerate(tokens)])
        lengths = [length + size for length, size in zip(lengths, sizes, strict=False)]

    def build(backend, matrix):
        table = matrix(VOCABULARY, (starts[-1] + 2 * len(starts) - 2) * dim, scale=1)
        cache, soft_cap = backend.cache(len(starts) - 1, dim, cache_dtype), 2.0 if dim in (10, 256) else None
        attention = Attention(cache, dim, starts, slopes, rotary, dim**-0.5, soft_cap, window, norm, norm)
        return lambda ops: ops.attend(ops.embed(table, 0), attention)

    ours, theirs = run_on_both(build, steps, dtype, gpu_of(processors=3))
    assert np.abs(ours - theirs).mean() < 2 * ROUNDING[dtype]
    # A key near a tie may round the other way in a narrow cache.
    assert np.abs(ours - theirs).max() < max(10 * ROUNDING[dtype], 0.05 * (cache_dtype != dtype))


@pytest.mark.parametrize("window", [None, 90])
@pytest.mark.sweep("None")
def test_long_contexts_are_split_beside_short_ones(window, monkeypatch):
    monkeypatch.setattr("shardwise.backends.cuda.attention._PROMPT_UNIT", 32)
    monkeypatch.setattr("shardwise.backends.cuda.splits._MERGED_PARTS", 4)
    tokens, blocks = random.Random(0).choices(range(VOCABULARY), k=180), [list(range(29, 15, -1))]
    steps = [
        [Chunk(tokens[:150], 0, blocks, 1), Chunk(tokens[:30], 0, [[1, 2, 3]], 1)],
        [Chunk(tokens[150:170], 150, blocks, 3)],
        [Chunk([4], 0, [[0]], 1), Chunk([5], 170, blocks, 1), Chunk([6], 30, [[1, 2, 3]], 1)],
        [Chunk([7], 171, blocks, 1)],
    ]

    def build(backend, matrix):
        table, cache, rotary = matrix(VOCABULARY, 4 * 8, scale=1), backend.cache(1, 8, "float32"), Rotary((1.0, 0.1))
        attention = Attention(cache, 8, (0, 2), (0.0, 0.0), rotary, 0.4, None, window, None, None, sinks=(0.5, 2.0))
        return lambda ops: ops.keep_outputs(ops.attend(ops.embed(table, 0), attention))

    np.testing.assert_allclose(*run_on_both(build, steps, "float32", gpu_of(processors=12)), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "kinds"), [("float32", "ddddd"), ("bfloat16", "44444"), ("float16", "d48f4"), ("float32", "nmnmn")]
)
def test_experts_of_any_formats(dtype, kinds):
    def build(backend, matrix):
        generator = np.random.default_rng(0)

        def weight(kind, *shape):
            kind = {"4": "int4", "8": "int8", "f": "fp8", "m": "mxfp4", "n": "nvfp4"}.get(kind)
            return held(backend, random_matrix(generator, kind, *shape)[0]) if kind else matrix(*shape)

        table, routing = matrix(VOCABULARY, 50, scale=1), matrix(VOCABULARY, 5, scale=2)
        experts = [
            Mlp(Projection(weight(k, 37, 50), weight(k, 37, 50), Activation("silu")), Projection(weight(k, 50, 37)))
            for k in kinds
        ]
        return lambda ops: ops.experts(
            ops.embed(table, 0), ops.embed(routing, 0), experts, Routing(2, renormalize=dtype == "float32")
        )

    sizes = [1, 3] if dtype == "float16" else [1, 45]
    assert_near(*run_on_both(build, steps_of(*sizes), dtype, gpu_of(processors=1)), dtype, slack=2)


@pytest.mark.parametrize("part", ["relu", "router", "int8", "fp8"])
def test_a_nan_is_never_lost(part):
    def build(backend, matrix):
        table, square = matrix(VOCABULARY, 6), matrix(6, 6)
        mlps = [Mlp(Projection(square), Projection(square))] * 6
        cache = backend.cache(1, 6, part if part in KINDS else "float32")
        attention = Attention(cache, 6, (0, 1), (0.0,), Rotary(), 1.0, None, None, None, None)

        def forward(ops):
            sound, broken = ops.embed(table, 0), ops.embed(table, 0, scale=np.nan)
            if part == "relu":
                return ops.linear(broken, Projection(square, None, Activation("relu")))
            if part == "router":
                return ops.experts(sound, broken, mlps, Routing(2))
            return ops.attend(ops.join(ops.join(sound, broken), sound), attention)

        return forward

    assert np.isnan(run_on_both(build, steps_of(1, 2), "float32")[0]).all()


def test_weights_are_read_back_as_they_were_given():
    def build(backend, matrix):
        tensor = random_matrix(np.random.default_rng(1), "int4", 9, 70)[0]
        dense = matrix(9, 70)
        found.append([backend.read_rows(dense, range(2, 7)), *backend.read_blocks(held(backend, tensor), range(2, 7))])
        return lambda ops: ops.embed(dense, 0)

    found = []
    run_on_both(build, steps_of(1), "float32")
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, theirs)
