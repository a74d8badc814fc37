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


# By tokens, with the number of programs that a processor has registers for.
_QUANTIZED = {
    16: (Tile(16, 64, 128), 4),
    32: (Tile(32, 128, 128), 2),
    64: (Tile(64, 64, 128), 2),
    128: (Tile(128, 128, 64, warps=8), 1),
}


def for_one_token(gpu: CudaDevice, is_dense: bool, inputs: int) -> Tile:
    """A thread takes 16 dense inputs, or a block of 32, from each row. Few threads should lie past a row's end."""
    of_warp, rows = (512, 4) if is_dense else (1024, 8)
    if gpu.processors == 1:  # the interpreter pays by the program
        rows *= 32
    warps = next((count for count in (4, 2) if -inputs % (count * of_warp) <= inputs // 6), 1)
    return Tile(1, rows, min(warps * of_warp, max(32, power_of_two(inputs))), warps)


def for_tokens(gpu: CudaDevice, dtype: torch.dtype, tokens: int, outputs: int, inputs: int) -> Tile:
    """Its stages fit in the 99 KB of shared memory that sm_86, 89 and 120 have."""
    if not gpu.has_tensor_cores_for(dtype):
        return Tile(16, 32, 32)
    tile, at_once = _QUANTIZED[min(128, max(16, power_of_two(tokens)))]
    programs = pieces_of(outputs, tile.outputs) * pieces_of(tokens, tile.tokens)
    parts = at_once * gpu.processors // programs  # a second wave of programs would leave most processors idle
    return tile._replace(parts=max(1, min(MOST_PARTS, parts, inputs // tile.inputs // 2)))


def for_experts(gpu: CudaDevice, dtype: torch.dtype, is_dense: bool, tokens: int) -> Tile:
    """`tokens` is the mean for an expert."""
    if not gpu.has_tensor_cores_for(dtype):
        return Tile(16, 32, 32)
    if is_dense:
        return Tile(16, 64, 128) if tokens <= 16 else Tile(64, 128, 64)
    return Tile(16, 128, 128) if tokens <= 16 else Tile(64, 128, 128, stages=2)
