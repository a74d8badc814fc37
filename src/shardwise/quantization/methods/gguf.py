"""GGUF's block types. Ranks unpickle these, so `gguf` is imported only for the types that need it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwise.quantization.codes import BLOCK, Blocks
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from shardwise.quantization.tensors import Arrangement, GroupedTensor, RoundedTensor
from shardwise.sharding.ranges import Ranges, runs_of, total_length
from shardwise.tensors.dtypes import READABLE, Array
from shardwise.tensors.sources import ListedTensor, TensorSource, indices_of, whole

_SHORT_ROW = 2048  # bytes; it is quicker to read such rows whole than a part of each


class BlockSize(NamedTuple):
    weights: int
    size: int  # in bytes


@cache
def block_of(gguf_type: str) -> BlockSize | None:
    """None if the type cannot be read."""
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
    from gguf.quants import dequantize

    kind = GGMLQuantizationType[gguf_type]
    block = BlockSize(*GGML_QUANT_SIZES[kind])
    try:
        dequantize(np.zeros((1, block.size), np.uint8), kind)
    except NotImplementedError:
        return None
    return block


def quantized_matrix(
    blocks: TensorSource, gguf_type: str, shape: tuple[int, ...], path: Path, order: TensorSource | None = None
) -> ListedTensor:
    """From the file's uint8 [rows, blocks, bytes]. `order` has, for each column, which run of 32 it is stored in."""
    if kept := KEPT_TYPES.get(gguf_type):
        return _Kept(shape, kept.quant_format, blocks, blocks, None, order or BLOCK, path, type=gguf_type)
    return _Rounded(_Dequantized(blocks, gguf_type, shape), path)


def dequantized(
    blocks: TensorSource, gguf_type: str, shape: tuple[int, ...], order: TensorSource | None = None
) -> TensorSource:
    """The exact float32 values of those blocks."""
    if gguf_type in KEPT_TYPES:
        return quantized_matrix(blocks, gguf_type, shape, Path(), order)
    return _Dequantized(blocks, gguf_type, shape)


def rounded_matrix(values: TensorSource, path: Path) -> ListedTensor:
    return _Rounded(values, path)


def _read_blocks(blocks: TensorSource, selection: Sequence[Ranges]) -> Array:
    rows, spans, *_ = selection
    _, count, size = blocks.shape
    if count * size > _SHORT_ROW or spans == (range(count),):
        return np.asarray(blocks.read([rows, spans, (range(size),)]), np.uint8)
    return np.asarray(blocks.read([rows, *whole([count, size])]), np.uint8).take(indices_of(spans), 1)


@dataclass(frozen=True, eq=False)
class _Kept(GroupedTensor):
    """Its `codes` and its `scales` are both the file's blocks, and a group is a run of 32 weights in the file."""

    type: str = ""

    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        groups, per_block = arrangement.groups, self.shape[1] // self.codes.shape[1] // BLOCK
        if not (count := total_length(rows)) * len(groups):
            codes = np.zeros((count, len(groups), self.quant_format.code_bytes), np.uint8)
            return Blocks(codes, np.zeros(codes.shape[:2], READABLE[self.quant_format.scale_storage]), None)
        needed, index = np.unique(groups // per_block, return_inverse=True)
        codes, scales = KEPT_TYPES[self.type].split(_read_blocks(self.codes, [rows, runs_of(needed.tolist())]))
        if not np.array_equal(places := index * per_block + groups % per_block, np.arange(scales.shape[1])):
            codes, scales = codes.take(places, 1), scales.take(places, 1)
        return Blocks(codes, scales, None)


@dataclass(frozen=True)
class _Dequantized:
    blocks: TensorSource
    type: str
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        from gguf.constants import GGMLQuantizationType
        from gguf.quants import dequantize

        width, columns = self.shape[1] // self.blocks.shape[1], indices_of(selection[1])
        needed, block_index = np.unique(columns // width, return_inverse=True)
        blocks = _read_blocks(self.blocks, [selection[0], runs_of(needed.tolist())])
        if not blocks.size:
            return np.zeros((len(blocks), len(columns)), np.float32)
        values: Array = dequantize(blocks.reshape(len(blocks), -1), GGMLQuantizationType[self.type])
        return values[:, block_index * width + columns % width]


class _Rounded(RoundedTensor):
    dtype = "int8"

    def __init__(self, source: TensorSource, path: Path) -> None:
        super().__init__(source, self.dtype)
        self.path = path
