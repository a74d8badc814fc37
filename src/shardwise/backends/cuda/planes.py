"""How a row of quantized codes lies on the device.

A block's bytes are cut into pieces of 16, and then of 4. A plane has one such piece of every block of the row, so that
neighbouring threads load neighbouring, aligned pieces. The row is padded to 16 bytes.

With 8 bits, each four blocks have their own two planes, so that a tile reads whole cache lines. Codes that index a
table are reordered within each word, so that each 16 bits hold four consecutive ones.
"""

from functools import reduce

import torch
from torch import Tensor

from shardwise.backends.cuda.device import pieces_of

_SWAPS = [(0x00F000F0, 4), (0x0000FF00, 8)]  # these bits, with those so much higher


def row_words(blocks: int, code_bytes: int) -> int:
    return pieces_of(blocks * code_bytes, 16) * 4


def to_planes(codes: Tensor, rows: Tensor, has_table: bool = False) -> None:
    """From uint8 [rows, blocks, code bytes] into int32 [rows, row_words]."""
    for piece, plane in _pairs(codes, rows):
        plane.copy_(reduce(_swapped, _SWAPS if has_table else [], piece))


def from_planes(rows: Tensor, blocks: int, code_bytes: int, has_table: bool = False) -> Tensor:
    codes = rows.new_empty(len(rows), blocks, code_bytes, dtype=torch.uint8)
    for piece, plane in _pairs(codes, rows):
        piece.copy_(reduce(_swapped, _SWAPS[::-1] if has_table else [], plane))
    return codes


def _swapped(words: Tensor, swap: tuple[int, int]) -> Tensor:
    mask, distance = swap
    changed = (words ^ words >> distance) & mask
    return words ^ changed ^ changed << distance


def _pairs(codes: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    if not codes.numel():
        return []
    _, blocks, code_bytes = codes.shape
    words = codes.view(torch.int32)
    if code_bytes != 32:
        return _planes_of(words, rows[:, : blocks * code_bytes // 4])
    whole = blocks // 4 * 4
    fours = words[:, :whole].unflatten(1, (whole // 4, 4)), rows[:, : 8 * whole].unflatten(1, (whole // 4, 32))
    return _planes_of(*fours) + _planes_of(words[:, whole:], rows[:, 8 * whole :])


def _planes_of(words: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each piece of [..., blocks, words], with its place in [..., blocks * words]."""
    blocks, count = words.shape[-2:]
    widths = [4] * (count // 4) + [1] * (count % 4)
    pairs = zip(words.split(widths, -1), rows.split([blocks * width for width in widths], -1), strict=True)
    return [(piece, plane.view(piece.shape)) for piece, plane in pairs]
