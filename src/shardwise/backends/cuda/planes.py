"""How a row of quantized codes lies on the device.

A block's bytes are cut into pieces of 16, and then of 4. A plane has one such piece of every block of the row, so that
neighbouring threads load neighbouring, aligned pieces. The row is padded to 16 bytes.
"""

import torch
from torch import Tensor

from shardwise.backends.cuda.device import pieces_of


def row_words(blocks: int, code_bytes: int) -> int:
    return pieces_of(blocks * code_bytes, 16) * 4


def to_planes(codes: Tensor, rows: Tensor) -> None:
    """From uint8 [rows, blocks, code bytes] into int32 [rows, row_words]."""
    for piece, plane in _pairs(codes, rows):
        plane.copy_(piece)


def from_planes(rows: Tensor, blocks: int, code_bytes: int) -> Tensor:
    codes = rows.new_empty(len(rows), blocks, code_bytes, dtype=torch.uint8)
    for piece, plane in _pairs(codes, rows):
        piece.copy_(plane)
    return codes


def _pairs(codes: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    if not codes.numel():
        return []
    _, blocks, code_bytes = codes.shape
    widths = [4] * (code_bytes // 16) + [1] * (code_bytes % 16 // 4)
    planes = rows[:, : blocks * sum(widths)].split([blocks * width for width in widths], 1)
    pieces = codes.view(torch.int32).split(widths, 2)
    return [(piece, plane.view(piece.shape)) for piece, plane in zip(pieces, planes, strict=True)]
