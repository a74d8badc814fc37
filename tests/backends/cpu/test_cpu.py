"""The native kernels against the reference backend, on every instruction set that this processor has."""

import random

import numpy as np
import pytest
import torch

import shardwise as sw
from shardwise.backends.interface import Activation, Attention, Chunk, Mlp, Norm, Projection, Rotary, Routing
from shardwise.backends.reference.activations import FUNCTIONS
from shardwise.tensors.dtypes import MODEL_DTYPES
from support.backends import VOCABULARY, run_on_both, steps_of
from support.models import assert_folder_matches, saved, tiny


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize("seed", range(6))
def test_linear_at_odd_sizes(seed, dtype):
    generator = random.Random(seed)
    inputs, outputs = generator.choice([1, 17, 63, 257, 700]), generator.choice([1, 15, 49, 130, 600])

    def build(_, matrix):
        table = matrix(VOCABULARY, inputs, scale=1)
        projection = Projection(matrix(outputs, inputs, seed % 2), matrix(outputs, inputs, True), Activation("silu"))
        return lambda ops: ops.linear(ops.keep_outputs(ops.embed(table, 0)), projection)

    ours, theirs = run_on_both(build, steps_of(*range(1, 15), 25, 200), dtype, threads=1 + seed % 3)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5)
    np.testing.assert_array_equal(ours[0], ours[-200])  # the same bits alone and in a batch


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activation_over_a_wide_range(function):
    parameters = {"leaky_relu": (0.2,), "soft_cap": (5.0,), "xielu": (0.3, -0.4, 0.5, -1e-6)}.get(function, ())
    parameters = (1.702, 7.0) if function == "clamped_swiglu" else parameters

    def build(_, matrix):
        table, projection = (
            matrix(VOCABULARY, 1, scale=1),
            Projection(matrix(100, 1, scale=20), None, Activation(function, parameters)),
        )
        return lambda ops: ops.linear(ops.keep_outputs(ops.embed(table, 0)), projection)

    np.testing.assert_allclose(*run_on_both(build, steps_of(200), "float32"), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("dtype", [*MODEL_DTYPES, "int8", "fp8"])
@pytest.mark.parametrize("seed", range(8))
def test_attention_over_scattered_blocks(seed, dtype):
    generator = random.Random(seed)
    dim, starts = generator.choice([2, 10, 24, 64, 80, 128]), generator.choice([(0, 1), (0, 2, 5, 6), (0, 7)])
    window, slopes = (
        generator.choice([None, 1, 19, 70]),
        tuple(generator.random() * (seed % 2) for _ in range(starts[-1])),
    )
    blocks = generator.sample(range(30), 30)
    steps, lengths = [], [0, 0]
    for sizes in [(1, 37), (90, 1), (1, 1), (5, 100), (1, 2)]:
        tokens = [generator.choices(range(VOCABULARY), k=size) for size in sizes]
        steps.append([Chunk(tokens[i], lengths[i], [blocks[i::2]], sizes[i]) for i in range(2)])
        lengths = [length + size for length, size in zip(lengths, sizes, strict=True)]

    def build(backend, matrix):
        table = matrix(VOCABULARY, (starts[-1] + 2 * len(starts) - 2) * dim, scale=1)
        norm = Norm(np.linspace(0.5, 2, dim, dtype=np.float32), None, 1e-5, False) if seed % 4 == 0 else None
        attention = Attention(
            backend.cache(len(starts) - 1, dim, dtype),
            dim,
            starts,
            slopes,
            rotary,
            dim**-0.5,
            [None, None, 2.0][seed % 3],
            window,
            norm,
            norm,
        )
        return lambda ops: ops.keep_outputs(ops.attend(ops.embed(table, 0), attention))

    rotary = Rotary(tuple(0.5**i for i in range(generator.randint(0, dim // 2))), 1.1, interleaved=seed % 3 == 0)
    ours, theirs = run_on_both(build, steps, "float32", 1 + seed % 3)
    # A key near a tie may round the other way in a narrow cache.
    np.testing.assert_allclose(ours, theirs, atol={"float32": 2e-5, "int8": 5e-2, "fp8": 0.2}.get(dtype, 1e-2))
    assert np.abs(ours - theirs).mean() < 1e-5


@pytest.mark.parametrize("threads", [1, 3])
def test_experts(threads, instruction_set):
    def build(_, matrix):
        table, router = matrix(VOCABULARY, 50, scale=1), Projection(matrix(5, 50))
        experts = [
            Mlp(Projection(matrix(37, 50), matrix(37, 50), Activation("silu")), Projection(matrix(50, 37)))
            for _ in range(5)
        ]

        def forward(ops):
            x = ops.keep_outputs(ops.embed(table, 0))
            return ops.experts(x, ops.linear(x, router), experts, Routing(2, renormalize=threads == 1))

        return forward

    rounds_inputs = instruction_set in ("avx512_bf16", "amx")
    results = run_on_both(build, steps_of(1, 7, 150), "bfloat16", threads)
    np.testing.assert_allclose(*results, atol=1e-2 if rounds_inputs else 2e-5)


def test_a_chunk_outside_the_cache_is_refused():
    with pytest.raises(ValueError, match="cache blocks"):
        run_on_both(
            lambda _, matrix: lambda ops: ops.keep_outputs(ops.embed(matrix(4, 4), 0)),
            [[Chunk([1], 0, [[30]], 1)]],
            "float32",
        )


@pytest.mark.parametrize("family", ["mixtral", "bloom"])
def test_whole_models_on_several_threads(family, tmp_path):
    model = tiny(family)
    assert_folder_matches(saved(model, tmp_path), model, threads=3)


def test_16_bit_results_have_the_same_bits_in_any_batch(llama_folder):
    prompts = torch.randint(101, (9, 70), generator=torch.Generator().manual_seed(0)).tolist()
    with (
        sw.LLM(llama_folder, tp=2, dtype="bfloat16") as together,
        sw.LLM(llama_folder, tp=2, dtype="bfloat16") as apart,
    ):
        batch = [out.logprobs for out in together.generate(prompts, max_tokens=20, logprobs=3)]
        assert batch == [apart.generate(prompt, max_tokens=20, logprobs=3)[0].logprobs for prompt in prompts]
