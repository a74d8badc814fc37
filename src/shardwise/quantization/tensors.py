"""Quantized matrices that are read a slice at a time. Each is [outputs, inputs], even where the module's is not.

Groups are cut from the whole matrix, so the values don't depend on who reads which columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from shardwise.quantization.codes import (
    BLOCK,
    Blocks,
    QuantFormat,
    blocks_in,
    dequantize,
    in_blocks,
    pack_codes,
    unpack_codes,
)
from shardwise.quantization.input_scales import InputScales
from shardwise.quantization.rounding import quantize
from shardwise.quantization.views import SomeRows, Unpacked, WordBytes
from shardwise.sharding.ranges import Ranges, runs_of, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import TensorSource, indices_of, row_runs, whole


@dataclass(frozen=True, eq=False)
class Arrangement:
    """How some columns of a matrix fill blocks. A block has columns of one group, and may have empty places."""

    columns: Array  # of the whole matrix: those chosen, in order
    order: Array  # int32: at each place, an index into `columns`, or -1
    groups: Array  # of each block
    spans: Ranges | None  # the whole matrix's blocks that these are, unless the columns were regrouped

    @property
    def places(self) -> Array:
        """Of each of `columns`."""
        return np.argsort(self.order)[len(self.order) - len(self.columns) :]

    def placed(self, by_column: Array) -> Array:
        """[blocks, 32], from a value for each column of the whole matrix. Empty places get 1."""
        values: Array = np.append(by_column[self.columns], by_column.dtype.type(1))[self.order]
        return values.reshape(-1, BLOCK)

    @cached_property
    def is_in_order(self) -> bool:
        count = len(self.columns)
        return len(self.groups) == blocks_in(count) and np.array_equal(self.order[:count], np.arange(count))


class QuantizedTensor(ABC):
    shape: tuple[int, ...]
    quant_format: QuantFormat

    @abstractmethod
    def arrange(self, columns: Ranges) -> Arrangement: ...

    @abstractmethod
    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks: ...

    @property
    def input_scales_key(self) -> object:
        """Matrices with equal ones have the same scales for their inputs."""
        return None

    def runs(self, rows: Ranges, arrangement: Arrangement) -> Iterator[range]:
        """Of rows, each small enough to add nothing to peak memory. Several threads may read them at once."""
        return row_runs(rows, len(arrangement.order), self)

    def pieces(self, rows: Ranges, arrangement: Arrangement) -> Iterator[Blocks]:
        return (self.read_blocks((run,), arrangement) for run in self.runs(rows, arrangement))

    def read(self, selection: Sequence[Ranges]) -> Array:
        """Dequantized, as float32."""
        rows, columns = selection
        arrangement = self.arrange(columns)
        return dequantize(self.read_blocks(rows, arrangement), self.quant_format)[:, arrangement.places]


@dataclass(frozen=True, eq=False)
class GroupedTensor(QuantizedTensor):
    """One that a checkpoint holds."""

    shape: tuple[int, ...]
    quant_format: QuantFormat
    codes: TensorSource  # uint8 [outputs, blocks of 32 inputs in their own order, code_bytes]
    scales: TensorSource  # [outputs, groups]
    zeros: TensorSource | None  # uint8 [outputs, groups]
    groups: int | TensorSource  # the inputs in each, or [inputs]: the group of each
    path: Path = Path()  # for messages
    factors: TensorSource | None = None  # float32 [outputs, 1]
    is_stored_by_input: bool = False  # the file has [inputs, outputs]
    input_scales: TensorSource | None = None  # float32 [inputs]

    @property
    def dtype(self) -> str:
        return self.quant_format.kind

    @property
    def input_scales_key(self) -> object:
        return None if self._input_scales is None else self._input_scales.tobytes()

    @cached_property
    def _input_scales(self) -> Array | None:
        return None if self.input_scales is None else self.input_scales.read(whole(self.shape[1:]))

    def arrange(self, columns: Ranges) -> Arrangement:
        if isinstance(self.groups, int):
            return _in_even_groups(tuple(columns), self.shape[1], self.groups)
        return _arrange(columns, self.groups.read(whole(self.shape[1:])))

    def only(self, rows: range) -> "GroupedTensor":
        """Those rows, which may have a step."""
        if rows == range(self.shape[0]):
            return self
        if isinstance(self.codes, CodesInBlocks | PairedCodes):  # so that the other rows are not repacked
            codes: TensorSource = replace(self.codes, source=SomeRows(self.codes.source, rows))
        else:
            codes = SomeRows(self.codes, rows)
        zeros, factors = (each and SomeRows(each, rows) for each in (self.zeros, self.factors))
        shape, scales = (len(rows), self.shape[1]), SomeRows(self.scales, rows)
        return replace(self, shape=shape, codes=codes, scales=scales, zeros=zeros, factors=factors)

    def runs(self, rows: Ranges, arrangement: Arrangement) -> Iterator[range]:
        """Longer runs, since nothing is widened: four bytes of codes count as one item."""
        width = len(arrangement.groups) * self.quant_format.code_bytes // 4
        if self.is_stored_by_input:  # a piece takes a read for each row of the file, however few outputs it has
            width = self.shape[1] // 32
        return row_runs(rows, width)

    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        def of_blocks(source: TensorSource) -> Array:
            values, groups = source.read([rows, (range(source.shape[1]),)]), arrangement.groups
            is_run = len(groups) and (np.diff(groups) == 1).all()
            return values[:, groups[0] : groups[-1] + 1] if is_run else values.take(groups, 1)

        spans = (range(self.codes.shape[1]),) if arrangement.spans is None else arrangement.spans
        codes = self.codes.read([rows, spans, (range(self.quant_format.code_bytes),)])
        if arrangement.spans is None:
            kind = self.quant_format.kind
            by_column = unpack_codes(codes, kind).reshape(len(codes), BLOCK * codes.shape[1])
            codes = pack_codes(in_blocks(by_column.take(arrangement.columns[arrangement.order], 1)), kind)
        scales = of_blocks(self.scales)
        if not self.quant_format.traits.scale_codes:
            scales = convert(scales, self.quant_format.scale_dtype)
        factors = self.factors.read([rows, (range(1),)]) if self.factors else None
        input_scales = None if self._input_scales is None else arrangement.placed(self._input_scales)
        return Blocks(codes, scales, of_blocks(self.zeros) if self.zeros else None, factors, input_scales)


class RoundedTensor(QuantizedTensor):
    """One that is quantized as it is read."""

    def __init__(self, source: TensorSource, kind: str, input_scales: InputScales | None = None) -> None:
        self.source, self.shape, self._input_scales = source, source.shape, input_scales
        self.quant_format = QuantFormat(kind, has_input_scales=input_scales is not None)

    @property
    def input_scales_key(self) -> object:
        return self._input_scales

    def arrange(self, columns: Ranges) -> Arrangement:
        return _in_even_groups(tuple(columns), self.shape[1], BLOCK)

    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        columns = _columns_in(arrangement.spans or (), self.shape[1])
        values, kind = self.source.read([rows, columns]), self.quant_format.kind
        if self._input_scales is None:
            return quantize(values, kind)
        scales = self._input_scales.values()
        blocks = quantize(convert(values, "float32") * (1 / scales[indices_of(columns)]), kind)
        return blocks._replace(input_scales=arrangement.placed(scales))


@dataclass(frozen=True)
class CodesInBlocks:
    """A source of one uint8 code for each weight, as a GroupedTensor takes it."""

    source: TensorSource
    kind: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[0], blocks_in(self.source.shape[1]), QuantFormat(self.kind).code_bytes

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows, spans, _ = selection
        columns = _columns_in(spans, self.source.shape[1])
        if not total_length(rows) * total_length(columns):
            return np.zeros(list(map(total_length, selection)), np.uint8)
        return pack_codes(in_blocks(self.source.read([rows, columns])), self.kind)


@dataclass(frozen=True)
class PairedCodes:
    """A source with the 4-bit codes of inputs 2i and 2i + 1 in byte i, as a GroupedTensor takes it."""

    source: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[0], blocks_in(2 * self.source.shape[1]), BLOCK // 2

    def read(self, selection: Sequence[Ranges]) -> Array:
        shape, (rows, spans, _) = list(map(total_length, selection)), selection
        if 0 in shape:
            return np.zeros(shape, np.uint8)
        stored = self.source.read([rows, _columns_in(spans, self.source.shape[1], BLOCK // 2)])
        if lacking := -stored.shape[1] % (BLOCK // 2):
            stored = np.pad(stored, [(0, 0), (0, lacking)])
        # Each half of a block is one word, so that NumPy moves eight bytes at once.
        first, second = np.ascontiguousarray(stored).view(np.uint64).reshape(-1, 2).T.copy()
        moved = (first >> 4 ^ second) & np.uint64(0x0F0F0F0F0F0F0F0F)
        even, odd = (first ^ moved << 4).view(np.uint8), (second ^ moved).view(np.uint8)
        codes: Array = odd.astype(np.uint16)
        codes <<= 8
        codes |= even
        return codes.view(np.uint8).reshape(shape)


def packed_codes(codes: Unpacked) -> TensorSource:
    """As a GroupedTensor takes them. Codes that are packed along the inputs need no unpacking on the way."""
    if codes.axis == 0:
        return CodesInBlocks(codes, f"int{codes.bits}")
    return PairedCodes(WordBytes(codes.words)) if codes.bits == 4 else CodesInBlocks(WordBytes(codes.words), "int8")


def _columns_in(blocks: Ranges, columns: int, size: int = BLOCK) -> Ranges:
    return tuple(range(columns)[run.start * size : run.stop * size] for run in blocks)


@lru_cache(maxsize=16)  # thousands of experts have the same one
def _in_even_groups(columns: Ranges, inputs: int, size: int) -> Arrangement:
    return _arrange(columns, np.arange(inputs) // size)


def _arrange(columns: Ranges, group_of: Array) -> Arrangement:
    if np.array_equal(group_of[::BLOCK].repeat(BLOCK)[: len(group_of)], group_of):
        return _in_own_blocks(columns, group_of[::BLOCK])
    return _by_group(columns, group_of)


def _in_own_blocks(columns: Ranges, group_of_block: Array) -> Arrangement:
    chosen = indices_of(columns)
    blocks, block_of = np.unique(chosen // BLOCK, return_inverse=True)
    order = np.full(len(blocks) * BLOCK, -1, np.int32)
    order[block_of * BLOCK + chosen % BLOCK] = np.arange(len(chosen))
    return Arrangement(chosen, order, group_of_block[blocks], runs_of(blocks.tolist()))


def _by_group(columns: Ranges, group_of: Array) -> Arrangement:
    """Sorts the columns by group, and pads each group to whole blocks."""
    chosen = indices_of(columns)
    groups, counts = np.unique(group_of[chosen], return_counts=True)
    blocks = -(-counts // BLOCK)
    padding = blocks * BLOCK - counts
    order = np.full(blocks.sum() * BLOCK, -1, np.int32)
    places = np.arange(len(chosen)) + (padding.cumsum() - padding).repeat(counts)
    order[places] = np.argsort(group_of[chosen], kind="stable")
    return Arrangement(chosen, order, groups.repeat(blocks), None)
