"""Quantized weights as torch tensors, which are widened each time they are used."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.interface import place_pieces
from shardwise.backends.reference.workspace import cast, joined, most_items, upload
from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat, plane_widths
from shardwise.quantization.formats.traits import FormatTraits
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.torch_arrays import to_array


@dataclass(frozen=True)
class QuantizedWeight:
    """Indexed by rows, like the tensor that it stands for. In a stack, its planes have one more axis in front."""

    quant_format: QuantFormat
    dtype: torch.dtype  # that it multiplies in
    shape: tuple[int, ...]
    places: Tensor | slice  # of the inputs, among the blocks' places
    order: Tensor | None  # the input at each place, or -1, unless they are in order
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    factors: Tensor | None
    input_scales: Tensor | None  # by place

    @staticmethod
    def of(
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        device: torch.device,
        dtype: torch.dtype,
    ) -> "QuantizedWeight":
        shape, inputs = (outputs, len(arrangement.groups)), len(arrangement.columns)
        codes = torch.empty(*shape, quant_format.code_bytes, dtype=torch.uint8, device=device)
        scales = torch.empty(shape, dtype=getattr(torch, quant_format.scale_storage), device=device)
        zeros = torch.empty(shape, dtype=torch.uint8, device=device) if quant_format.has_zeros else None
        has_factors = quant_format.traits.has_factors
        factors = torch.empty(outputs, 1, dtype=torch.float32, device=device) if has_factors else None
        input_scales = (
            torch.ones(shape[1], BLOCK, dtype=torch.float32, device=device) if quant_format.has_input_scales else None
        )
        for target, values in place_pieces((codes, scales, zeros, factors, input_scales), pieces):
            target[:] = torch.tensor(values).view(target.dtype)
        places: Tensor | slice = slice(inputs) if arrangement.is_in_order else upload(arrangement.places, device)
        order = None if arrangement.is_in_order else upload(arrangement.order, device)
        planes = codes, scales, zeros, factors, None if input_scales is None else input_scales.flatten()
        return QuantizedWeight(quant_format, dtype, (outputs, inputs), places, order, *planes)

    @property
    def nbytes(self) -> int:
        return self.scales.numel() * self.quant_format.block_bytes

    def blocks(self, rows: slice) -> Blocks:
        """As `of` took them."""
        zeros, factors = (None if each is None else to_array(each[rows]) for each in (self.zeros, self.factors))
        input_scales = None if self.input_scales is None else to_array(self.input_scales).reshape(-1, BLOCK)
        return Blocks(to_array(self.codes[rows]), to_array(self.scales[rows]), zeros, factors, input_scales)

    def multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """`x @ weight.T`, widening only some rows at a time."""
        (outputs, inputs), x = self.shape, self.placed(x, dtype)
        if outputs <= (step := max(1, most_items(x.device) // max(1, inputs))):
            return functional.linear(x, self.widened(None, dtype))
        runs = (slice(row, row + step) for row in range(0, outputs, step))
        return joined([functional.linear(x, self.widened(rows, dtype)) for rows in runs], -1)

    def placed(self, x: Tensor, dtype: torch.dtype, choices: Tensor | None = None) -> Tensor:
        """The inputs as `widened` needs them. In a stack, each row has chosen a matrix."""
        if self.order is not None:
            x = functional.pad(x, (0, 1))[:, self.order]
        elif padding := -x.shape[1] % BLOCK:
            x = functional.pad(x, (0, padding))
        if self.input_scales is None:
            return cast(x, dtype)
        return torch.mul(x, _some(self.input_scales, choices), out=torch.empty_like(x, dtype=dtype))

    def widened(self, rows: Tensor | slice | None, dtype: torch.dtype) -> Tensor:
        """By place, and without the inputs' scales."""
        levels, traits = self._levels(rows, dtype), self.quant_format.traits
        scales, mins = _some(self.scales, rows), None
        scales = scales.view(*scales.shape, 1, 1)
        if traits.scale_codes and traits.scale_codes.decode:
            items = scales[..., 0]
            scales, mins = traits.scale_codes.decode(items.view(torch.float16).float(), items.view(torch.int8))
            scales = scales[..., None]
        elif traits.scale_codes:
            scales = _scale_table(traits, scales.device)[scales.view(torch.uint8).int()].mT
        if self.factors is not None:
            scales = scales * _some(self.factors, rows)[..., None, None]
        out = levels.new_empty(levels.shape, dtype=dtype)
        if mins is None:
            torch.mul(levels, cast(scales, torch.float32) if dtype == torch.float32 else scales, out=out)
        else:
            torch.addcmul(-mins[..., None], levels, scales, out=out)
        return out.flatten(-3)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """float32."""
        weights = self.widened(rows, torch.float32)
        return (weights if self.input_scales is None else weights.mul_(self.input_scales))[:, self.places]

    def _levels(self, rows: Tensor | slice | None, dtype: torch.dtype) -> Tensor:
        """[rows, blocks, halves, 16]."""
        traits, device = self.quant_format.traits, self.codes.device
        if traits.values is not None and traits.bits == 4:  # one look-up for both codes of a byte
            packed = _some(self.codes, rows)
            pairs = _level_table(traits, dtype, device).index_select(0, packed.view(-1).int())
            return pairs.view(dtype).view(*packed.shape, 2).mT
        codes: Tensor = self._unpacked(rows).unflatten(-1, (2, BLOCK // 2))
        if traits.values is not None:
            return _level_table(traits, dtype, device).index_select(0, codes.view(-1).int()).view(codes.shape)
        if self.zeros is None:
            return (codes - traits.zero_point).view(torch.int8)
        return codes - _some(self.zeros, rows).short()[..., None, None]

    def _unpacked(self, rows: Tensor | slice | None) -> Tensor:
        """As `unpack_codes`, but four bytes at a time."""
        packed, (low, *high) = _some(self.codes, rows), plane_widths(self.quant_format.traits.bits)
        if low == 8:
            return packed
        words = packed.view(torch.int32).unsqueeze(-2)
        codes = bit_fields(words[..., :low] if high else words, low)
        if high:
            codes.add_(bit_fields(words[..., low:], high[0]).view(codes.shape), alpha=1 << low)
        return codes.view(torch.uint8).flatten(-2)


def bit_fields(words: Tensor, width: int) -> Tensor:
    """From int32 [..., 1, words] to [..., fields, words], in which each byte has one field of its byte."""
    return (words >> _shifts(width, words.device)).bitwise_and_(0x01010101 * ((1 << width) - 1))


def _some(plane: Tensor, rows: Tensor | slice | None) -> Tensor:
    return plane if rows is None else plane[rows] if isinstance(rows, slice) else plane.index_select(0, rows)


@cache
def _shifts(width: int, device: torch.device) -> Tensor:
    return upload(np.arange(0, 8, width)[:, None], device, np.int32)


@cache
def _level_table(traits: FormatTraits, dtype: torch.dtype, device: torch.device) -> Tensor:
    """By code. With 4 bits it is by byte, and an item has the bits of two levels."""
    levels = upload(traits.values, device, np.float32).to(dtype)
    if traits.bits != 4:
        return levels
    pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)
    return pairs.view(torch.int64 if dtype == torch.float32 else torch.int32).flatten()


@cache
def _scale_table(traits: FormatTraits, device: torch.device) -> Tensor:
    assert traits.scale_codes
    return upload(traits.scale_codes.values, device, np.float32)
