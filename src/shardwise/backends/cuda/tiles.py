"""How a matrix product is cut into programs. The sizes were tuned on an H100."""

from typing import NamedTuple

import torch

from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two

MOST_PARTS = 8


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 3
    parts: int = 1  # of the inputs, each with programs of its own


def for_one_token(gpu: CudaDevice, is_dense: bool, outputs: int, inputs: int) -> Tile:
    """A thread takes 8 dense inputs, or a block of 32, from each row."""
    own, rows = (8, 4) if is_dense else (32, 8)
    if gpu.processors == 1:  # the interpreter pays by the program
        rows *= 32
    width = min(2048 if is_dense else 4096, max(32, power_of_two(inputs)))
    return Tile(1, rows, width, min(4, max(1, width // own // 32)), 2)


def for_tokens(gpu: CudaDevice, dtype: torch.dtype, tokens: int, outputs: int, inputs: int) -> Tile:
    """Its stages fit in the 99 KB of shared memory that sm_86, 89 and 120 have."""
    if not gpu.has_tensor_cores_for(dtype):
        return Tile(16, 32, 32)
    tile = Tile(min(64, max(16, power_of_two(tokens))), 64, 128)
    programs = pieces_of(outputs, tile.outputs) * pieces_of(tokens, tile.tokens)
    return tile._replace(parts=max(1, min(MOST_PARTS, 4 * gpu.processors // programs, inputs // tile.inputs // 2)))


def for_experts(gpu: CudaDevice, dtype: torch.dtype, tokens: int) -> Tile:
    """`tokens` is the mean for an expert."""
    if not gpu.has_tensor_cores_for(dtype):
        return Tile(16, 32, 32)
    return Tile(16, 64, 128) if tokens <= 16 else Tile(64, 64, 64)
