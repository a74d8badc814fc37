"""Quantized matrices with random codes, and their values worked out apart from the library."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.ggml import GGML_KINDS
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.tensors.dtypes import convert

KINDS = tuple(kind for kind in FORMATS if kind != "nf4")  # that one is only for training
LUT4 = np.float32([-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27])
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
    if kind in GGML_KINDS:
        return _random_ggml(generator, kind.upper(), outputs, inputs)
    has_zeros = kind in ("int8", "int4") and bool(generator.integers(2))
    has_input_scales = bool(FORMATS[kind].targets) and bool(generator.integers(3))
    scale_dtype = str(generator.choice(["bfloat16", "float16", "float32"]))
    quant_format = QuantFormat(kind, scale_dtype, has_zeros, has_input_scales)
    size, levels = int(generator.choice([20, 32, 32, 64, 1000])), 2 ** int(kind[-1])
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
    elif kind == "lut4":
        values, scales = LUT4[codes], convert(convert(scales, "float32") / 4, scale_dtype)
    else:
        values = codes.astype(np.float32) - zeros[:, group_of].astype(np.float32)
    parts = CodesInBlocks(InMemory(codes), kind), InMemory(scales), InMemory(zeros) if has_zeros else None
    tensor = GroupedTensor((outputs, inputs), quant_format, *parts, InMemory(group_of) if is_shuffled else size)
    values = values * convert(scales, "float32")[:, group_of]
    if not has_input_scales:
        return tensor, values
    input_scales = generator.uniform(0.5, 1.5, inputs).astype(np.float32)
    return replace(tensor, input_scales=InMemory(input_scales)), values * input_scales


def random_gguf_blocks(generator, gguf_type, shape, size=1.0):
    """uint8 [rows, blocks, bytes] with any bits, but whose weights are about `size` large."""
    kind = gguf.GGMLQuantizationType[gguf_type]
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(256, size=(shape[0], shape[1] // weights, block_bytes), dtype=np.uint8)
    start = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(gguf_type, 0)
    count = 2 if gguf_type in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    floats = blocks[..., start : start + 2 * count].view(np.float16)
    factors = generator.uniform(0.5, 1.5, floats.shape) * generator.choice([-1, 1], (*floats.shape[:2], 1))
    floats[:] = factors
    floats[:] = factors * size / gguf.dequantize(blocks.reshape(shape[0], -1), kind).std()
    return blocks


def _random_ggml(generator, gguf_type, outputs, inputs):
    """The first columns of a wider matrix, in the form that a saved folder has them."""
    shape = outputs, -(-inputs // 256) * 256
    blocks = random_gguf_blocks(generator, gguf_type, shape, inputs**-0.5)
    values = gguf.dequantize(blocks.reshape(outputs, -1), gguf.GGMLQuantizationType[gguf_type])
    kept, count = KEPT_TYPES[gguf_type], -(-inputs // 32)
    codes, scales = (InMemory(each[:, :count]) for each in kept.split(blocks))
    return GroupedTensor((outputs, inputs), kept.quant_format, codes, scales, None, 32), values[:, :inputs]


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
