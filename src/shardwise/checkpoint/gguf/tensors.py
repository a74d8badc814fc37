"""A GGUF file's tensors as sources. Ranks unpickle these, so `gguf` is imported only for the types that need it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.methods.gguf import quantized_matrix
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import ListedTensor, StoredTensor, TensorSource, dense_strides, indices_of, read_rows
from shardwise.tensors.views import ListedView, SameShape

PLAIN_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first
    size: int  # in bytes

    def expert(self, index: int) -> "TensorInfo":
        size = self.size // self.shape[0]
        return replace(self, offset=self.offset + index * size, shape=self.shape[1:], size=size)

    def stored_as(self, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
        return StoredTensor(self.path, self.offset, dtype, shape, dense_strides(shape))


@dataclass(frozen=True)
class Reordered(SameShape):
    """Rows that are stored as [..., second, first, unit], in the order [..., first, second, unit]."""

    sizes: tuple[int, int, int]  # first, second, unit

    def read(self, selection: Sequence[Ranges]) -> Array:
        first, second, unit = self.sizes
        stored = np.arange(self.shape[0]).reshape(-1, second, first, unit).swapaxes(1, 2).ravel()
        return read_rows(self.source, stored[indices_of(selection[0])], selection[1:])


@dataclass(frozen=True)
class LessOne(SameShape):
    def read(self, selection: Sequence[Ranges]) -> Array:
        return convert(self.source.read(selection), "float32") - 1


def listed(name: str, entry: TensorInfo, reorder: tuple[int, int, int] | None = None) -> ListedTensor:
    def in_order(stored: StoredTensor) -> TensorSource:
        if reorder and stored.shape[0] % math.prod(reorder):
            raise ShardwiseError(f"The {stored.shape[0]} rows of {name} in {entry.path} are not whole heads.")
        return Reordered(stored, reorder) if reorder else stored

    if dtype := PLAIN_TYPES.get(entry.type):
        return ListedView(in_order(entry.stored_as(dtype, entry.shape)), entry.path, dtype)
    width, size = _block_of(name, entry)
    blocks = in_order(entry.stored_as("uint8", (entry.shape[0], entry.shape[1] // width, size)))
    return quantized_matrix(blocks, entry.type, entry.shape, entry.path)


def _block_of(name: str, entry: TensorInfo) -> tuple[int, int]:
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
