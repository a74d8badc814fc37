"""GGUF's block types. Ranks unpickle these, so `gguf` is imported only for the types that need it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement, GroupedTensor, RoundedTensor
from shardwise.quantization.views import Unsigned
from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import ListedTensor, TensorSource, indices_of, whole

KEPT_TYPES = {"Q8_0": "int8", "Q4_0": "int4"}  # the others are rounded anew
_SCALE_BYTES = 2  # a float16 at the start of each block of those two


def quantized_matrix(blocks: TensorSource, gguf_type: str, shape: tuple[int, ...], path: Path) -> ListedTensor:
    """From the file's uint8 [rows, blocks, bytes]."""
    if kind := KEPT_TYPES.get(gguf_type):
        codes = Unsigned(_Codes(blocks)) if kind == "int8" else _Codes(blocks)
        return _Kept(shape, QuantFormat(kind, "float16"), codes, _Scales(blocks), None, BLOCK, path)
    return _Rounded(_Dequantized(blocks, gguf_type, shape), path)


@dataclass(frozen=True)
class _Codes:
    blocks: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.blocks.shape[:2], self.blocks.shape[2] - _SCALE_BYTES

    def read(self, selection: Sequence[Ranges]) -> Array:
        blocks = self.blocks.read([*selection[:2], *whole(self.blocks.shape[2:])])
        return np.ascontiguousarray(blocks[..., _SCALE_BYTES:])


@dataclass(frozen=True)
class _Scales:
    blocks: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks.shape[:2]

    def read(self, selection: Sequence[Ranges]) -> Array:
        blocks = self.blocks.read([*selection, *whole(self.blocks.shape[2:])])
        return np.ascontiguousarray(blocks[..., :_SCALE_BYTES]).view(np.float16)[..., 0]


class _Kept(GroupedTensor):
    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        """The scales lie among the codes, so to read all of a row's would be to read the whole row."""
        selection = [rows, arrangement.spans or ()]
        return Blocks(self.codes.read([*selection, *whole(self.codes.shape[2:])]), self.scales.read(selection), None)


@dataclass(frozen=True)
class _Dequantized:
    blocks: TensorSource
    type: str
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        from gguf.constants import GGMLQuantizationType
        from gguf.quants import dequantize

        width, columns = self.shape[1] // self.blocks.shape[1], indices_of(selection[1])
        needed, block_of = np.unique(columns // width, return_inverse=True)
        blocks = self.blocks.read([selection[0], runs_of(needed.tolist()), *whole(self.blocks.shape[2:])])
        if not blocks.size:
            return np.zeros((len(blocks), len(columns)), np.float32)
        values: Array = dequantize(blocks.reshape(len(blocks), -1), GGMLQuantizationType[self.type])
        return values[:, block_of * width + columns % width]


class _Rounded(RoundedTensor):
    dtype = "int8"

    def __init__(self, source: TensorSource, path: Path) -> None:
        super().__init__(source, self.dtype)
        self.path = path
