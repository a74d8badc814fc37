"""A format that only states its traits is rounded, sliced, saved and multiplied like the built-in ones."""

from typing import get_args

import numpy as np
import torch

from shardwise.backends.reference.quantized import QuantizedWeight
from shardwise.checkpoint.safetensors_file import Contents, list_tensors, write_file
from shardwise.config import PrecisionOptions
from shardwise.declarations import declarations
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import FormatTraits
from shardwise.quantization.methods import saved
from shardwise.quantization.schemes import SCHEME_BITS, smaller_schemes
from shardwise.quantization.tensors import RoundedTensor
from shardwise.tensors.sources import whole
from support.quantized import InMemory

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
FP4 = FormatTraits(
    name="fp4", bits=4, values=E2M1, largest=6, encode=lambda scaled: np.abs(scaled[..., None] - E2M1).argmin(-1)
)


def test_a_format_needs_only_its_traits(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMATS, "fp4", FP4)
    generator = np.random.default_rng(0)
    weight = generator.choice(E2M1, (5, 70))
    weight[:, ::32] = -6  # so that each block's scale is its row's, and rounding loses nothing
    weight *= 2.0 ** generator.integers(-3, 3, (5, 1))
    rounded = RoundedTensor(InMemory(weight), "fp4")
    assert rounded.quant_format.block_bytes == 18

    write_file(tmp_path / "saved", [Contents(*saved.stored_parts("w", rounded))])
    for tensor in (rounded, saved.read_saved(list_tensors(tmp_path / "saved"))["w"]):
        np.testing.assert_array_equal(tensor.read(whole(weight.shape)), weight)
        arrangement = tensor.arrange((range(20, 67),))
        shard = QuantizedWeight.of(
            3,
            tensor.quant_format,
            arrangement,
            tensor.pieces((range(1, 4),), arrangement),
            torch.device("cpu"),
            torch.float32,
        )
        np.testing.assert_array_equal(shard.multiply(torch.eye(47), torch.float32).T, weight[1:4, 20:67])


def test_quantize_takes_every_scheme():
    [[literal]] = [each.types for each in declarations(PrecisionOptions) if each.name == "quantize"]
    assert get_args(literal) == tuple(SCHEME_BITS)


def test_a_plan_suggests_only_narrower_formats():
    expected = {None: ["int8", "int4"], "int8": ["int4"], "fp8": ["int4"], "int4": []}
    assert {kind: smaller_schemes(kind) for kind in expected} == expected
