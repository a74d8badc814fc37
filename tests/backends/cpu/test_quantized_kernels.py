"""The quantized kernels against their plain twins, on every instruction set that this processor has."""

import numpy as np
import pytest

from shardwise.backends.interface import Activation, Projection
from shardwise.quantization.codes import QuantFormat, dequantize, in_blocks
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.rounding import quantize, quantize_plainly
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.tensors.dtypes import READABLE
from support.backends import VOCABULARY, held, run_on_both, steps_of
from support.quantized import KINDS, InMemory, random_matrix


def build_linear(seed, kind):
    """On a slice of the columns, with a gate of another layout."""

    def build(backend, _):
        generator = np.random.default_rng(seed)
        inputs, outputs = generator.choice([1, 17, 64, 257, 2100]), generator.choice([1, 15, 49, 130, 300])
        first = int(generator.choice([0, 0, 32, 45]))
        table = held(backend, random_matrix(generator, kind, VOCABULARY, inputs)[0])
        up, gate = (
            held(
                backend,
                random_matrix(generator, each, outputs, first + inputs + 3)[0],
                (range(first, first + inputs),),
                generator.random(outputs, np.float32) if seed % 2 else None,
            )
            for each in (kind, KINDS[seed % len(KINDS)])
        )
        projection = Projection(up, gate, Activation("sigmoid"))

        def forward(ops):
            x = ops.keep_outputs(ops.embed(table, 0, scale=inputs**0.5))
            return ops.join(ops.linear(x, projection), ops.linear(x, Projection(gate)))

        return forward

    return build


@pytest.mark.sweep(r"[0-4]-(int[48]|fp8)|[347]-..fp4|[12]-(int[56]|lut4)|1-i?q.*bfloat|4-i?q.*float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_linear_at_odd_sizes(seed, kind, dtype):
    ours, theirs = run_on_both(build_linear(seed, kind), steps_of(*range(1, 15), 25, 200), dtype, 1 + seed % 3)
    # Rounding the inputs to 8 bits costs under 1% on average.
    error, size = np.abs(ours - theirs), np.abs(theirs)
    assert error.mean() <= (1e-6 if dtype == "float32" else 0.015) * size.mean()
    assert error.max() <= (1e-5 if dtype == "float32" else 0.03) * size.max()
    np.testing.assert_array_equal(ours[0], ours[-200])  # the same bits alone and in a batch


@pytest.mark.parametrize("widths", [(32, 16, 7), (16, 48, 16, 16), (16, 5, 16)])
def test_linears_of_unlike_formats_side_by_side(widths):
    def build(backend, matrix):
        generator, table = np.random.default_rng(0), matrix(VOCABULARY, 300)
        parts = zip(("lut4", "q4_k", "int6", "q6_k"), widths, strict=False)
        projections = [Projection(held(backend, random_matrix(generator, *each, 300)[0])) for each in parts]
        return lambda ops: ops.linears(ops.keep_outputs(ops.embed(table, 0)), projections)

    ours, theirs = run_on_both(build, steps_of(1, 5, 40, 200), "bfloat16", 3)
    assert np.abs(ours - theirs).max() <= 0.03 * np.abs(theirs).max()


@pytest.mark.parametrize("kind", [each for each in KINDS if each not in ("fp8", "nvfp4")])
@pytest.mark.parametrize("end", [np.argmin, np.argmax])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_dont_saturate(kind, end, sign):
    traits = FORMATS[kind]
    code = end(traits.levels(np.arange(2**traits.bits)))
    codes = CodesInBlocks(InMemory(np.full((16, 64), code, np.uint8)), kind)
    quant_format = QuantFormat(kind, traits.scale_codes.name if traits.scale_codes else "float32")
    # Each float16 of an item is about 1, and its small integers are not 0.
    item = np.full(8, 127 if kind == "mxfp4" else 0x3C, np.uint8).view(READABLE[quant_format.scale_storage])[0]
    tensor = GroupedTensor((16, 64), quant_format, codes, InMemory(np.full((16, 2), item)), None, 32)

    def build(backend, _):
        matrix = held(backend, tensor)
        return lambda ops: ops.linear(ops.keep_outputs(ops.embed(matrix, 0, scale=sign)), Projection(matrix))

    np.testing.assert_allclose(*run_on_both(build, steps_of(3), "bfloat16"), rtol=0.01)


def test_inputs_that_are_not_finite_show_in_the_result():
    def build(backend, matrix):
        table, tensor = matrix(VOCABULARY, 40), random_matrix(np.random.default_rng(0), "int8", 5, 40)[0]
        projection = Projection(held(backend, tensor))
        return lambda ops: ops.linear(ops.keep_outputs(ops.embed(table, 0, scale=np.inf)), projection)

    assert not np.isfinite(run_on_both(build, steps_of(2), "bfloat16")).any()


@pytest.mark.parametrize(
    ("kind", "most_error"), [("int8", 0.006), ("int6", 0.021), ("int5", 0.042), ("lut4", 0.078), ("fp8", 0.027)]
)
def test_rounding_gives_the_bits_of_its_twin(kind, most_error):
    generator = np.random.default_rng(0)
    normal = generator.normal(size=(37, 250)).astype(np.float32)
    values = normal * np.exp(generator.normal(0, 3, normal.shape)).astype(np.float32)
    values[0], values[1, :40] = 0, 1e-38
    for ours, theirs in zip(quantize(values, kind), quantize_plainly(in_blocks(values), kind), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert np.std(dequantize(quantize(normal, kind), QuantFormat(kind))[:, :250] - normal) < most_error
    normal[0, 0], normal[1, 3] = np.nan, np.inf
    assert np.isnan(dequantize(quantize(normal, kind), QuantFormat(kind))[:2, :32]).all()
