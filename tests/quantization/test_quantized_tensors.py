import numpy as np
import pytest

from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.input_scales import InputScales
from shardwise.quantization.random_matrices import rounded_from_pools
from shardwise.quantization.tensors import RoundedTensor
from shardwise.tensors.seeded import RandomTensor
from shardwise.tensors.sources import whole
from support.quantized import KINDS, InMemory, random_matrix


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_a_slice_has_the_values_of_the_whole(seed, kind):
    generator = np.random.default_rng(seed)
    stored, values = random_matrix(generator, kind, 21, int(generator.integers(1, 300)))
    scales = InputScales.of_weights([InMemory(values)]) if seed % 2 else None
    rounded = RoundedTensor(InMemory(values), kind if FORMATS[kind].encode else "lut4", scales)
    for tensor, expected in [(stored, values), (rounded, rounded.read(whole(values.shape)))]:
        for _ in range(5):
            cuts = [np.sort(generator.integers(size + 1, size=4)).tolist() for size in values.shape]
            selection = [(range(a, b), range(c, d))[: generator.integers(3)] for a, b, c, d in cuts]
            np.testing.assert_array_equal(tensor.read(selection), InMemory(expected).read(selection))


@pytest.mark.parametrize("kind", ["int8", "lut4", "int5"])
def test_a_large_random_matrix_is_rounded_as_any_other(kind):
    source = RandomTensor("weight", (1024, 640), RandomTensor.make_pool(0, "bfloat16")[:5000])
    ones = None if kind == "int8" else InputScales(640, lambda: np.ones(640))
    plain = RoundedTensor(source, kind, ones)
    quick = rounded_from_pools({"weight": plain})["weight"]
    assert (quick.quant_format, quick.input_scales_key) == (plain.quant_format, ones)
    for selection in (whole(source.shape), [(range(900, 950), range(3)), (range(7, 70), range(600, 640))], [(), ()]):
        np.testing.assert_array_equal(quick.read(selection), plain.read(selection))
