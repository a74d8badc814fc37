"""A quantized matrix as the kernels read it (see `Matrix` in csrc/matrix.h): filling it, and reading it back."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from shardwise import native
from shardwise.backends.cpu.weight_layout import PANEL, padded, rows_of
from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat, scale_items
from shardwise.quantization.formats.nf4 import NF4
from shardwise.quantization.formats.traits import SUPER_BLOCK, FormatTraits
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import Array


class QuantizedPanels:
    def __init__(
        self, take: Callable[[int], Array], outputs: int, quant_format: QuantFormat, arrangement: Arrangement
    ) -> None:
        """`take` gives so many bytes of memory."""
        self._format, self._outputs, self._blocks = quant_format, outputs, len(arrangement.groups)
        self._inputs, (shared, own) = len(arrangement.columns), quant_format.scale_bytes
        self._super_block_of, self._shared_bytes = None, 0
        if shared:
            distinct, index = np.unique(arrangement.groups // SUPER_BLOCK, return_inverse=True)
            self._super_block_of, self._shared_bytes = index.astype(np.int32), len(distinct) * shared
        row_bytes = self._shared_bytes + self._blocks * (quant_format.code_bytes + own + quant_format.has_zeros)
        self.nbytes, self._panels = outputs * row_bytes, take(padded(outputs) * row_bytes)
        self._factors = take(4 * padded(outputs)).view(np.float32) if quant_format.traits.has_factors else None
        self._input_scales = None
        if quant_format.has_input_scales:
            self._input_scales = take(4 * BLOCK * self._blocks).view(np.float32).reshape(-1, BLOCK)

    def matrix(self, pieces: Iterable[Blocks], bias: Array | None, order: Array | None, rounds_inputs: bool) -> Any:
        """It points into this object, and into `bias` and `order`."""
        module, traits = native.module(), self._format.traits
        kind, zero, levels, unit = _native_levels(traits)
        matrix = module.Matrix.quantized(
            *(self._panels, bias, self._outputs, self._inputs),
            *(module.DType[kind], module.Scales[self._format.scale_dtype], zero, self._format.has_zeros),
            rounds_inputs=rounds_inputs,
            order=order,
            input_scales=self._input_scales,
            levels=levels,
            unit=unit,
            factors=self._factors,
            super_block_of=self._super_block_of,
        )
        if traits is NF4:
            matrix = matrix.with_float_levels(traits.values)
        row = 0
        for codes, scales, zeros, factors, input_scales in pieces if self._blocks else ():
            module.pack_blocks(codes, np.ascontiguousarray(scales).view(np.uint8), zeros, row, matrix)
            if self._factors is not None:
                self._factors[row : row + len(codes), None] = factors
            if self._input_scales is not None:
                self._input_scales[:] = input_scales
            row += len(codes)
        return matrix

    def read(self, rows: range) -> Blocks:
        module, quant_format, (shared, own) = native.module(), self._format, self._format.scale_bytes
        by_panel = self._panels.reshape(padded(self._outputs) // PANEL, -1)
        blocks = by_panel[:, PANEL * self._shared_bytes :].reshape(len(by_panel), self._blocks, -1)
        edges = [PANEL * quant_format.code_bytes, PANEL * (quant_format.code_bytes + own)]
        codes, scales, zeros = np.split(blocks, edges, 2)
        lane_bytes = module.ScaleTraits(module.Scales[quant_format.scale_dtype]).lane_bytes
        own_bytes = rows_of(scales, lane_bytes, rows).reshape(len(rows), self._blocks, own)
        shared_bytes = own_bytes[..., :0]
        if self._super_block_of is not None:
            by_super_block = rows_of(by_panel[:, : PANEL * self._shared_bytes], 2, rows).reshape(len(rows), -1, shared)
            shared_bytes = by_super_block.take(self._super_block_of, 1)
        return Blocks(
            rows_of(codes, 4, rows).reshape(len(rows), -1, quant_format.code_bytes),
            scale_items(quant_format.scale_storage, shared_bytes, own_bytes),
            rows_of(zeros, 1, rows) if quant_format.has_zeros else None,
            None if self._factors is None else self._factors[rows.start : rows.stop, None],
            self._input_scales,
        )


@cache  # which also keeps the levels alive for the native matrices
def _native_levels(traits: FormatTraits) -> tuple[str, int, Array | None, float]:
    """The kind of codes and the zero point. A table's values become unsigned multiples of a unit."""
    if traits is NF4:
        return "int4", 8, None, 1.0
    if traits.values is None or traits.bits != 4:
        return f"int{traits.bits}" if traits.values is None else traits.name, traits.zero_point, None, 1.0
    unit = min(1.0, float(np.abs(traits.values[traits.values != 0]).min()))
    levels = (traits.values / unit).astype(int)
    assert np.array_equal(levels * unit, traits.values)
    zero = next(each for each in (16, 32, 128) if np.abs(levels).max() <= each)
    return "table4", zero, (levels + zero).astype(np.uint8), unit
