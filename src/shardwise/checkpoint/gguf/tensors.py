"""A GGUF file's tensors as sources. Ranks unpickle these, so `gguf` is imported only for the types that need it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import BLOCK
from shardwise.quantization.methods.gguf import block_of, dequantized, quantized_matrix, rounded_matrix
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.file_stamps import Stamp
from shardwise.tensors.sources import ListedTensor, TensorSource, dense_strides, indices_of
from shardwise.tensors.stored import RemoteFile, StoredTensor
from shardwise.tensors.views import Joined, ListedView, SameShape, Transposed, Window

PLAIN_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first
    remote: RemoteFile | None = None
    stamp: Stamp = ()  # of the file, when its header was read


@dataclass(frozen=True)
class Encoded:
    """A tensor in the file's type. It is cut, joined and reordered lazily, and keeps its blocks wherever it can."""

    name: str
    path: Path
    type: str
    shape: tuple[int, ...]
    source: TensorSource  # the values, or for a block type uint8 [..., blocks, bytes]
    was_quantized: bool = False  # its blocks could not be kept, so it is rounded again
    order: TensorSource | None = None  # if its columns were reordered, the run of 32 that each is stored in

    @staticmethod
    def of(name: str, entry: TensorInfo) -> "Encoded":
        dtype, shape = PLAIN_TYPES.get(entry.type, "uint8"), entry.shape
        if entry.type not in PLAIN_TYPES:
            if not (block := block_of(entry.type)):
                raise ShardwiseError(
                    f"{name} in {entry.path} has the type {entry.type}, which the gguf package cannot read. "
                    "Use another file."
                )
            shape = (*shape[:-1], shape[-1] // block.weights, block.size)
        stored = StoredTensor(
            entry.path, entry.offset, dtype, shape, dense_strides(shape), entry.stamp, remote=entry.remote
        )
        return Encoded(name, entry.path, entry.type, entry.shape, stored)

    def listed(self) -> ListedTensor:
        if self.was_quantized:
            return rounded_matrix(self.source, self.path)
        if dtype := PLAIN_TYPES.get(self.type):
            return ListedView(self.source, self.path, dtype)
        if len(self.shape) != 2:
            raise ShardwiseError(f"{self.name} in {self.path} is {self.type}, but only matrices can be quantized.")
        return quantized_matrix(self.source, self.type, self.shape, self.path, self.order)

    def reshaped(self, *shape: int) -> "Encoded":
        """Only before any other change. A block type keeps its last axis."""
        stored = cast(StoredTensor, self.source)
        sizes = shape if self.type in PLAIN_TYPES else (*shape[:-1], *stored.shape[-2:])
        if math.prod(sizes) != math.prod(stored.shape):
            raise ValueError(f"{self.name} has the shape {list(self.shape)} and the type {self.type}")
        return replace(self, shape=shape, source=replace(stored, shape=sizes, strides=dense_strides(sizes)))

    def rows(self, part: range) -> "Encoded":
        return replace(self, shape=(len(part), *self.shape[1:]), source=Window(self.source, 0, part))

    def chunks(self, count: int) -> list["Encoded"]:
        """Equal runs of rows."""
        size, left = divmod(self.shape[0], count)
        if left:
            raise ValueError(f"the {self.shape[0]} rows of {self.name} are not {count} equal parts")
        return [self.rows(range(index * size, (index + 1) * size)) for index in range(count)]

    def unstacked(self, parts: int = 1) -> list["Encoded"]:
        """The entries along its first axis, each cut into `parts` runs of rows."""
        count, rows, *others = self.shape
        return self.reshaped(count * rows, *others).chunks(count * parts)

    def reordered(self, first: int, second: int, unit: int, axis: int = 0) -> "Encoded":
        """Indices that are stored as [..., second, first, unit], in the order [..., first, second, unit]."""
        if self.shape[axis] % (first * second * unit):
            raise ValueError(f"the shape {list(self.shape)} of {self.name} is not whole heads")
        if 1 in (first, second):
            return self
        block = self.shape[axis] // self.source.shape[axis]
        if block > 1 and self.type in KEPT_TYPES and not unit % BLOCK:
            order = self.order or _Runs(self.shape[axis:])
            return replace(self, order=_Reordered(order, 0, (first, second, unit)))
        if unit % block:
            return replace(self.decoded(), was_quantized=True).reordered(first, second, unit, axis)
        return replace(self, source=_Reordered(self.source, axis, (first, second, unit // block)))

    def decoded(self) -> "Encoded":
        if self.type in PLAIN_TYPES:
            return self
        return replace(self, type="F32", source=dequantized(self.source, self.type, self.shape, self.order), order=None)

    def transposed(self) -> "Encoded":
        values = self.decoded()
        return replace(values, shape=self.shape[::-1], source=Transposed(values.source, 0, 1))

    def mapped(self, function: Callable[[Array], Array]) -> "Encoded":
        """`function` takes float32 values, and must be one that pickle can name."""
        return replace(self, type="F32", source=_Mapped(self.decoded().source, function), order=None)


def joined(parts: Sequence[Encoded]) -> Encoded:
    """Their rows, one after the other."""
    first, shape = parts[0], (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    if len(types := {part.type for part in parts}) > 1 or any(part.order for part in parts):
        first = replace(first, type="F32", was_quantized=not types <= PLAIN_TYPES.keys(), order=None)
        parts = [part.mapped(np.asarray) for part in parts]
    return replace(first, shape=shape, source=Joined(tuple(part.source for part in parts), 0))


def less_one(values: Array) -> Array:
    return values - 1


def log_of_negative(values: Array) -> Array:
    with np.errstate(divide="ignore"):  # a decay that underflowed to 0 has the logarithm -inf
        return np.log(-values.astype(np.float64)).astype(np.float32)


@dataclass(frozen=True)
class _Runs:
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return indices_of(selection[0]) // BLOCK


@dataclass(frozen=True)
class _Reordered(SameShape):
    axis: int
    sizes: tuple[int, int, int]

    def read(self, selection: Sequence[Ranges]) -> Array:
        first, second, unit = self.sizes
        stored = np.arange(self.shape[self.axis]).reshape(-1, second, first, unit).swapaxes(1, 2).ravel()
        distinct, places = np.unique(stored[indices_of(selection[self.axis])], return_inverse=True)
        chosen = [runs_of(distinct.tolist()) if axis == self.axis else each for axis, each in enumerate(selection)]
        return self.source.read(chosen).take(places, self.axis)


@dataclass(frozen=True)
class _Mapped(SameShape):
    function: Callable[[Array], Array]

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.function(convert(self.source.read(selection), "float32"))
