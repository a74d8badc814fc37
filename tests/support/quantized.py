"""Quantized matrices with random codes, and their values worked out apart from the library."""

from dataclasses import dataclass

import numpy as np
import torch

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.tensors.dtypes import convert

KINDS = tuple(FORMATS)
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class InMemory:
    values: np.ndarray

    @property
    def shape(self):
        return self.values.shape

    def read(self, selection):
        return self.values[np.ix_(*(np.array([i for run in ranges for i in run], int) for ranges in selection))]


def random_matrix(generator, kind, outputs, inputs):
    """A GroupedTensor of any layout, and its float32 values."""
    if kind in ("mxfp4", "nvfp4"):
        return _random_fp4(generator, kind, outputs, inputs)
    has_zeros = kind != "fp8" and bool(generator.integers(2))
    quant_format = QuantFormat(kind, str(generator.choice(["bfloat16", "float16", "float32"])), has_zeros)
    size, levels = int(generator.choice([20, 32, 32, 64, 1000])), 16 if kind == "int4" else 256
    group_of = np.arange(inputs) // size
    if is_shuffled := generator.integers(3) == 0:
        generator.shuffle(group_of)
    codes = generator.integers(levels, size=(outputs, inputs), dtype=np.uint8)
    shape = (outputs, group_of.max() + 1)
    zeros = generator.integers(levels, size=shape, dtype=np.uint8) if has_zeros else np.full(shape, levels // 2)
    scales = convert(generator.uniform(-4, 4, shape) / levels / inputs**0.5, quant_format.scale_dtype)
    if kind == "fp8":
        codes[codes % 128 == 127] = 0
        values = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()
    else:
        values = codes.astype(np.float32) - zeros[:, group_of].astype(np.float32)
    parts = CodesInBlocks(InMemory(codes), kind), InMemory(scales), InMemory(zeros) if has_zeros else None
    tensor = GroupedTensor((outputs, inputs), quant_format, *parts, InMemory(group_of) if is_shuffled else size)
    return tensor, values * convert(scales, "float32")[:, group_of]


def _random_fp4(generator, kind, outputs, inputs):
    codes, blocks = generator.integers(16, size=(outputs, inputs), dtype=np.uint8), -(-inputs // 32)
    if kind == "mxfp4":
        stored = generator.integers(124, 127, (outputs, blocks), np.uint8) - np.uint8(np.log2(inputs) / 2)
        scales, factors = np.exp2(stored.astype(np.float32) - 127).repeat(32, 1), None
    else:
        pairs = generator.integers(0, generator.choice([12, 127]), (outputs, 2 * blocks), np.uint8)  # with subnormals
        stored, scales = pairs.view(np.int16), torch.from_numpy(pairs).view(torch.float8_e4m3fn).float().numpy()
        factors = np.float32(generator.uniform(0.2, 0.6, (outputs, 1)) / (scales.max() or 1) / inputs**0.5)
        scales, factors = (scales * factors).repeat(16, 1), InMemory(factors)
    quant_format = QuantFormat(kind, FORMATS[kind].scale_codes.name)
    parts = CodesInBlocks(InMemory(codes), kind), InMemory(stored), None, 32
    return GroupedTensor((outputs, inputs), quant_format, *parts, factors=factors), E2M1[codes] * scales[:, :inputs]
