"""Quantized matrices with random codes, and their values worked out apart from the library."""

from dataclasses import dataclass

import numpy as np
import torch

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.tensors.dtypes import convert

KINDS = tuple(FORMATS)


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
