"""Quantized matrices and stacks against NumPy, by each way of multiplying them."""

import numpy as np
import pytest
import torch

from shardwise.backends.interface import Capacity
from shardwise.backends.reference import int4, matrices, quantized
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.distributed.collectives.subgroups import Single
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.tensors import GroupedTensor
from shardwise.tensors.dtypes import convert
from shardwise.tensors.sources import whole
from support.backends import held
from support.cuda import DEVICE
from support.quantized import KINDS, CodesInBlocks, InMemory, random_matrix

pytestmark = pytest.mark.gpu
OUTPUTS, INPUTS, COUNT = 24, 256, 6
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}  # of the largest product


def backend_in(dtype):
    return ReferenceBackend(DEVICE, dtype, Capacity(1, 1, 0), Single(), 1)


def weights(backend, kind, dtype):
    """Matrices of one format, and their values."""
    generator = np.random.default_rng(0)
    if kind == "dense":
        values = convert(generator.normal(size=(COUNT, OUTPUTS, INPUTS)), dtype)
        return [backend.matrix(each.shape, [each], None) for each in values], convert(values, "float32")
    made = [symmetric_int4(generator) if kind == "tiled" else random_matrix(generator, kind, OUTPUTS, INPUTS)]
    while len(made) < COUNT:
        other = symmetric_int4(generator) if kind == "tiled" else random_matrix(generator, kind, OUTPUTS, INPUTS)
        made += [other] * (other[0].quant_format == made[0][0].quant_format)
    return [held(backend, tensor) for tensor, _ in made], np.stack([values for _, values in made])


def symmetric_int4(generator):
    codes = generator.integers(16, size=(OUTPUTS, INPUTS), dtype=np.uint8)
    scales = convert(generator.normal(size=(OUTPUTS, INPUTS // 64)), "bfloat16")
    parts = CodesInBlocks(InMemory(codes), "int4"), InMemory(scales), None
    values = (codes.astype(np.float32) - 8) * convert(scales, "float32").repeat(64, 1)
    return GroupedTensor(codes.shape, QuantFormat("int4"), *parts, 64), values


def check_products(backend, stack, values, dtype):
    kernels, generator = backend.for_tensors(), torch.Generator().manual_seed(0)
    for rows in (1, 3, 70):
        x = torch.randn(rows, INPUTS, generator=generator).to(getattr(torch, dtype))
        choices = torch.randint(1, COUNT, (rows,), generator=generator)
        expected = np.einsum("roi,ri->ro", values[choices.numpy()], x.float().numpy())
        chosen = kernels.multiply_chosen(x.to(DEVICE), stack, choices.to(DEVICE))
        first = kernels.multiply(x.to(DEVICE), stack[0])
        for ours, theirs in [(chosen, expected), (first, x.float().numpy() @ values[0].T)]:
            np.testing.assert_allclose(ours.float().cpu(), theirs, atol=TOLERANCES[dtype] * np.abs(theirs).max())


@pytest.mark.parametrize("kind", ["dense", *KINDS])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.sweep("^float32|^bfloat16")
def test_products(kind, dtype, monkeypatch):
    backend = backend_in(dtype)
    stack, values = weights(backend, kind, dtype)
    check_products(backend, stack, values, dtype)
    monkeypatch.setattr(matrices, "most_items", lambda _: 4 * OUTPUTS * INPUTS)  # so that they go in pieces
    monkeypatch.setattr(quantized, "most_items", lambda _: 5 * INPUTS)
    check_products(backend, stack, values, dtype)


def test_torchs_int4_matmul(monkeypatch):
    """Without a GPU, only the layout is tested, by widening it."""
    if DEVICE == "cpu":
        monkeypatch.setattr(int4.TiledWeight, "suits", lambda _: True)
        monkeypatch.setattr(int4, "_MOST_ROWS", 0)
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("It needs sm_80")
    backend = backend_in("bfloat16")
    stack, values = weights(backend, "tiled", "bfloat16")
    assert all(isinstance(each.weight, int4.TiledWeight) for each in stack)
    check_products(backend, stack, values, "bfloat16")
    np.testing.assert_array_equal(stack[1].look_up(torch.tensor([17, 2], device=DEVICE)).cpu(), values[1, [17, 2]])
    tensor, _ = symmetric_int4(np.random.default_rng(0))
    given = tensor.read_blocks((range(3, 20),), tensor.arrange(whole(tensor.shape)[1]))
    for ours, theirs in zip(backend.read_blocks(stack[0], range(3, 20)), given, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("loads_for_inference", [False, True])
def test_a_stack_holds_its_matrices_only_once(loads_for_inference):
    backend = backend_in("float32")
    with torch.inference_mode(loads_for_inference):
        stack, values = weights(backend, "dense", "float32")
    with torch.inference_mode(not loads_for_inference):
        check_products(backend, stack, values, "float32")
    assert len({each.weight.untyped_storage().data_ptr() for each in stack}) == 1
    np.testing.assert_array_equal(backend.read_rows(stack[4], range(2, 9)), values[4, 2:9])
