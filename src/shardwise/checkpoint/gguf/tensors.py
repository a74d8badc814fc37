"""A GGUF file's tensors as sources. Ranks unpickle these, so `gguf` is imported only for the types that need it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement, GroupedTensor, RoundedTensor
from shardwise.quantization.views import Unsigned, read_rows
from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import ListedTensor, StoredTensor, TensorSource, dense_strides, indices_of, whole
from shardwise.tensors.views import ListedView

PLAIN_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
KEPT_TYPES = {"Q8_0": "int8", "Q4_0": "int4"}
_SCALE_BYTES = 2  # a float16 at the start of each block of those two


@dataclass(frozen=True)
class Entry:
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first
    size: int  # in bytes

    def expert(self, index: int) -> "Entry":
        size = self.size // self.shape[0]
        return replace(self, offset=self.offset + index * size, shape=self.shape[1:], size=size)

    def stored_as(self, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
        return StoredTensor(self.path, self.offset, dtype, shape, dense_strides(shape))


@dataclass(frozen=True)
class Reordered:
    """Rows that are stored as [..., second, first, unit], in the order [..., first, second, unit]."""

    source: TensorSource
    sizes: tuple[int, int, int]  # first, second, unit

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, selection: Sequence[Ranges]) -> Array:
        first, second, unit = self.sizes
        stored = np.arange(self.shape[0]).reshape(-1, second, first, unit).swapaxes(1, 2).ravel()
        return read_rows(self.source, stored[indices_of(selection[0])], selection[1:])


@dataclass(frozen=True)
class LessOne:
    source: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, selection: Sequence[Ranges]) -> Array:
        return convert(self.source.read(selection), "float32") - 1


@dataclass(frozen=True)
class _Codes:
    blocks: TensorSource  # uint8 [rows, blocks, bytes]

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


def listed(name: str, entry: Entry, reorder: tuple[int, int, int] | None = None) -> ListedTensor:
    def in_order(stored: StoredTensor) -> TensorSource:
        if reorder and stored.shape[0] % math.prod(reorder):
            raise ShardwiseError(f"The {stored.shape[0]} rows of {name} in {entry.path} are not whole heads.")
        return Reordered(stored, reorder) if reorder else stored

    if dtype := PLAIN_TYPES.get(entry.type):
        return ListedView(in_order(entry.stored_as(dtype, entry.shape)), entry.path, dtype)
    width, size = _block_of(name, entry)
    blocks = in_order(entry.stored_as("uint8", (entry.shape[0], entry.shape[1] // width, size)))
    if kind := KEPT_TYPES.get(entry.type):
        codes = Unsigned(_Codes(blocks)) if kind == "int8" else _Codes(blocks)
        return _Kept(entry.shape, QuantFormat(kind, "float16"), codes, _Scales(blocks), None, BLOCK, entry.path)
    return _Rounded(_Dequantized(blocks, entry.type, entry.shape), entry.path)


def _block_of(name: str, entry: Entry) -> tuple[int, int]:
    """Its weights and its bytes."""
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
    from gguf.quants import dequantize

    kind = GGMLQuantizationType[entry.type]
    width, size = GGML_QUANT_SIZES[kind]
    try:
        dequantize(np.zeros((1, size), np.uint8), kind)
    except NotImplementedError:
        raise ShardwiseError(
            f"{name} in {entry.path} has the type {entry.type}, which the gguf package cannot read. Use another file."
        ) from None
    if len(entry.shape) != 2:
        raise ShardwiseError(f"{name} in {entry.path} is {entry.type}, but only matrices can be quantized.")
    return width, size
