"""Weights in the layout of torch's int4 matmul, for the one format that it multiplies without changing a value."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.reference.quantized import QuantizedWeight, bit_fields
from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat, pack_codes, unpack_codes
from shardwise.tensors.torch_arrays import to_array

_FORMAT = QuantFormat("int4", "bfloat16")
_MOST_ROWS = 64  # of inputs; for more, widening the weight is faster


@dataclass(frozen=True)
class TiledWeight(QuantizedWeight):
    """`codes` is int32 [rows / 8, blocks / 4, 32, 4]."""

    @staticmethod
    def suits(weight: QuantizedWeight) -> bool:
        outputs, blocks = weight.scales.shape
        fits = outputs * blocks > 0 and outputs % 8 == 0 and blocks % 4 == 0
        return fits and (weight.quant_format, weight.dtype) == (_FORMAT, torch.bfloat16) and _works(weight.codes.device)

    @staticmethod
    def tiled(weight: QuantizedWeight) -> "TiledWeight":
        return TiledWeight(**vars(replace(weight, codes=_tiles(unpack_codes(weight.codes, "int4", torch.cat)))))

    def multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype != torch.bfloat16 or not 0 < len(x) <= _MOST_ROWS:
            return super().multiply(x, dtype)
        return _multiply(self.placed(x, dtype), self.codes, self.scales)

    def blocks(self, rows: slice) -> Blocks:
        return Blocks(pack_codes(to_array(self._unpacked(rows)), "int4"), to_array(self.scales[rows]), None)

    def _unpacked(self, rows: Tensor | slice | None) -> Tensor:
        words = self.codes.unflatten(-2, (8, 4)).transpose(-4, -3)  # [rows / 8, 8, blocks / 4, pairs, 4]
        if rows is not None and len(self.shape) == 2:
            chosen = torch.arange(self.shape[0], device=words.device)[rows]
            words = words[chosen // 8, chosen % 8]
        else:
            words = (words if rows is None else words[rows]).flatten(-5, -4)
        # As in `_tiles`, backwards.
        codes = bit_fields(words.reshape(-1, 1, 1), 4).view(torch.uint8).view(-1, 4, 4, 2, 2, 2)
        return codes.permute(0, 2, 5, 3, 1, 4).reshape(*words.shape[:-3], -1, BLOCK)


def _tiles(codes: Tensor) -> Tensor:
    """From [rows, blocks, 32]. A word has the same pair of codes from each quarter of a block."""
    rows, blocks, _ = codes.shape
    # Tile, row, tile, block, half, quarter of the half, pair, code of the pair.
    low, high = codes.view(rows // 8, 8, blocks // 4, 4, 2, 2, 4, 2).permute(5, 0, 2, 1, 6, 3, 7, 4).unbind()
    return low.bitwise_or(high << 4).reshape(rows // 8, blocks // 4, 32, 16).view(torch.int32)


def _multiply(x: Tensor, tiles: Tensor, scales: Tensor) -> Tensor:
    scales_and_offsets = functional.pad(scales.T[..., None], (0, 1)).contiguous()
    return torch._weight_int4pack_mm(x.contiguous(), tiles, BLOCK, scales_and_offsets)


@cache
def _works(device: torch.device) -> bool:
    """torch does not document the layout, and has another for other devices, so a small product shows it."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (16, 8, BLOCK), generator=generator, dtype=torch.uint8, device="cpu").to(device)
    scales = torch.randn(16, 8, generator=generator, device="cpu").to(device, torch.bfloat16)
    product = _multiply(torch.eye(8 * BLOCK, dtype=torch.bfloat16, device=device), _tiles(codes), scales)
    return torch.equal(product.T, ((codes.bfloat16() - 8) * scales[..., None]).flatten(1))
