"""GGUF's block types. Ranks unpickle these, so `gguf` is imported only for the types that need it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement, GroupedTensor, RoundedTensor
from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.tensors.dtypes import READABLE, Array
from shardwise.tensors.sources import ListedTensor, TensorSource, indices_of, whole

# A block of these is a scale and then 32 codes, in our own layout. The other types are rounded anew.
KEPT_TYPES = {
    "Q8_0": QuantFormat("int8", "float16"),
    "Q4_0": QuantFormat("int4", "float16"),
    "MXFP4": QuantFormat("mxfp4", "e8m0"),
}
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


def quantized_matrix(blocks: TensorSource, gguf_type: str, shape: tuple[int, ...], path: Path) -> ListedTensor:
    """From the file's uint8 [rows, blocks, bytes]."""
    if quant_format := KEPT_TYPES.get(gguf_type):
        codes, scales = _Codes(blocks, quant_format), _Scales(blocks, quant_format)
        return _Kept(shape, quant_format, codes, scales, None, BLOCK, path)
    return _Rounded(_Dequantized(blocks, gguf_type, shape), path)


def dequantized(blocks: TensorSource, gguf_type: str, shape: tuple[int, ...]) -> TensorSource:
    """The exact float32 values of those blocks."""
    if gguf_type in KEPT_TYPES:
        return quantized_matrix(blocks, gguf_type, shape, Path())
    return _Dequantized(blocks, gguf_type, shape)


def rounded_matrix(values: TensorSource, path: Path) -> ListedTensor:
    return _Rounded(values, path)


def _read_blocks(blocks: TensorSource, selection: Sequence[Ranges]) -> Array:
    rows, spans, *_ = selection
    _, count, size = blocks.shape
    if count * size > _SHORT_ROW or spans == (range(count),):
        return np.asarray(blocks.read([rows, spans, (range(size),)]), np.uint8)
    return np.asarray(blocks.read([rows, *whole([count, size])]), np.uint8).take(indices_of(spans), 1)


@dataclass(frozen=True)
class _Codes:
    blocks: TensorSource
    quant_format: QuantFormat

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.blocks.shape[:2], self.quant_format.code_bytes

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.within(_read_blocks(self.blocks, selection))

    def within(self, blocks: Array) -> Array:
        codes = blocks[..., -self.quant_format.code_bytes :]
        return codes + np.uint8(128) if self.quant_format.kind == "int8" else np.ascontiguousarray(codes)


@dataclass(frozen=True)
class _Scales:
    blocks: TensorSource
    quant_format: QuantFormat

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks.shape[:2]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.within(_read_blocks(self.blocks, selection))

    def within(self, blocks: Array) -> Array:
        storage = READABLE[self.quant_format.scale_storage]
        return np.ascontiguousarray(blocks[..., : storage.itemsize].view(storage)[..., 0])


class _Kept(GroupedTensor):
    codes: _Codes
    scales: _Scales

    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        """The scales lie among the codes, so one read gets both."""
        blocks = _read_blocks(self.codes.blocks, [rows, arrangement.spans or ()])
        return Blocks(self.codes.within(blocks), self.scales.within(blocks), None)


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
