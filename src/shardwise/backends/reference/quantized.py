"""Quantized weights as torch tensors, which are widened each time they are used."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.backends.interface import place_pieces
from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat, scaled_levels, unpack_codes
from shardwise.quantization.tensors import Arrangement

_WIDENED_ITEMS = 1 << 20


@dataclass(frozen=True)
class QuantizedWeight:
    """Indexed by rows, like the tensor that it stands for."""

    quant_format: QuantFormat
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    places: Tensor | slice  # of the inputs, among the blocks' places
    shape: tuple[int, int]
    factors: Tensor | None = None
    input_scales: Tensor | None = None

    @staticmethod
    def of(
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        device: torch.device | str,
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
        places = torch.tensor(arrangement.places, device=device)
        chosen = slice(inputs) if arrangement.is_in_order else places
        return QuantizedWeight(quant_format, codes, scales, zeros, chosen, (outputs, inputs), factors, input_scales)

    @property
    def nbytes(self) -> int:
        return self.scales.numel() * self.quant_format.block_bytes

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weight.T`, widening only some rows at a time."""
        step = max(1, _WIDENED_ITEMS // max(1, self.shape[1]))
        return torch.cat([x @ self[row : row + step].T.to(x.dtype) for row in range(0, len(self) or 1, step)], -1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """float32."""
        codes, traits = unpack_codes(self.codes[rows], self.quant_format.kind, torch.cat), self.quant_format.traits
        if traits.values is not None:
            levels = torch.tensor(traits.values, device=codes.device)[codes.int()]
        else:
            levels = codes.float()
            levels -= traits.zero_point if self.zeros is None else self.zeros[rows].unsqueeze(-1)
        scales, mins = self.scales[rows].unsqueeze(-1), None
        if traits.scale_codes and traits.scale_codes.decode:
            scales, mins = traits.scale_codes.decode(scales.view(torch.float16).float(), scales.view(torch.int8))
        elif traits.scale_codes:
            scales = torch.tensor(traits.scale_codes.values, device=codes.device)[scales.view(torch.uint8).int()]
        if self.factors is not None:
            scales *= self.factors[rows].unsqueeze(-1)
        weights: Tensor = scaled_levels(levels, scales, mins)
        return (weights if self.input_scales is None else weights.mul_(self.input_scales.flatten()))[:, self.places]
