"""Weights on the device, and choosing how to multiply by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import linear as kernels
from shardwise.backends.interface import Activation, Projection

_FEW_TOKENS = 64  # with more, widening quantized weights for cuBLAS is cheaper than widening them for each tile
_WIDENED_ITEMS = 1 << 25  # at once
_IDENTITY = Activation("linear")


class Weight(NamedTuple):
    """What the kernels take. Quantized weights keep the layout of `Blocks`."""

    items: Tensor
    depth: int  # places in a row
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # an Arrangement's, unless the inputs are in order
    # A weight has at most one of zeros, factors and input scales, which takes the place of the zeros in `experts`.
    factors: Tensor | None = None  # by output
    input_scales: Tensor | None = None  # by place
    # By expert: how far its items, scales, zeros and order lie from these, in 16 items; its blocks, or -1 to skip it.
    experts: Tensor | None = None


class Routes(NamedTuple):
    choices: Tensor  # [tokens, chosen] experts
    lists: Tensor  # [experts, tokens] indices into the choices
    counts: Tensor  # of each list


@dataclass(frozen=True, eq=False)
class CudaMatrix:
    weight: Weight
    kind: str  # "dense", or a QuantFormat's
    outputs: int
    inputs: int

    @property
    def format(self) -> object:
        """Experts with the same one share a launch."""
        return self.kind, self.outputs, self.inputs, tuple(getattr(part, "dtype", None) for part in self.weight)


def stacked(gpu: CudaDevice, matrices: Sequence[CudaMatrix | None]) -> CudaMatrix:
    """One matrix that stands for each expert's, where they lie. Those that are None are skipped."""
    first = next(each for each in matrices if each)
    zeros = next((name for name in ("factors", "input_scales") if getattr(first.weight, name) is not None), "zeros")
    bias = first.weight.bias
    if bias is not None:  # small enough to copy: [experts, outputs]
        bias = torch.stack([cast(Tensor, (each or first).weight.bias) for each in matrices])
    table = np.full((len(matrices), 5), -1, np.int64)
    for row, matrix in zip(table, matrices, strict=True):
        if matrix is None:
            continue
        row[4] = matrix.weight.depth // 32
        for column, name in enumerate(("items", "scales", zeros, "order")):
            if (part := getattr(matrix.weight, name)) is not None:
                row[column], rest = divmod(part.data_ptr() - getattr(first.weight, name).data_ptr(), 16 * part.itemsize)
                assert not rest, "weights are aligned to 64 bytes or more"
    return CudaMatrix(
        first.weight._replace(bias=bias, experts=gpu.tensor(table)), first.kind, first.outputs, first.inputs
    )


def look_up(
    table: CudaMatrix, out: Tensor, ids: Tensor | None, sampled: Tensor | None, first: int, scale: float
) -> Tensor:
    if not table.outputs:
        return out.zero_()
    width = min(1024, max(32, power_of_two(table.weight.depth)))
    grid = (len(out), pieces_of(table.weight.depth, width))
    kernels.look_up[grid](ids, sampled, out, table.weight, first, table.outputs, table.inputs, scale, table.kind, width)
    return out


def as_dense(matrix: CudaMatrix, like: Tensor) -> Tensor:
    """Its values, which are widened for this one use if it is quantized."""
    if matrix.kind == "dense":
        return matrix.weight.items
    return look_up(matrix, like.new_empty(matrix.outputs, matrix.inputs), None, None, 0, 1.0)


def project(gpu: CudaDevice, x: Tensor, projection: Projection) -> Tensor:
    """One token is bound by reading the weights, which our kernel does with no launch for its epilogue."""
    matrix, gate, activation = projection.matrix, projection.gate, projection.activation or _IDENTITY
    out = gpu.empty(len(x), matrix.outputs, dtype=x.dtype)
    if not out.numel():
        return out
    if len(x) == 1 or (matrix.kind != "dense" and len(x) <= _FEW_TOKENS and gpu.has_tensor_cores_for(x.dtype)):
        multiply(gpu, x, out, projection, len(x))
        return out
    _by_cublas(x, matrix, out)
    if projection.activation or matrix.weight.bias is not None:
        gates, gate_bias = (_by_cublas(x, gate, torch.empty_like(out)), gate.weight.bias) if gate else (None, None)
        kernels.epilogue[len(x), pieces_of(matrix.outputs, 1024)](
            out,
            matrix.weight.bias,
            gates,
            gate_bias,
            matrix.outputs,
            _parameters(activation),
            activation.function,
            1024,
        )
    return out


def multiply(
    gpu: CudaDevice, x: Tensor, out: Tensor, projection: Projection, tokens: int, routes: Routes | None = None
) -> None:
    matrix, gate, activation = projection.matrix, projection.gate, projection.activation or _IDENTITY
    experts = len(routes.counts) if routes else 1
    if tokens == 1:
        rows = 4 if matrix.kind == "dense" else 8
        if gpu.processors == 1:  # the interpreter pays by the program
            rows *= 32
        tile = _Tile(1, rows, min(2048, max(32, power_of_two(matrix.inputs))))
        grid, warps = (len(out), 1), 8 if matrix.kind == "dense" and tile.inputs == 2048 else 4
    else:
        tile = _tile_for(gpu, x.dtype, len(out) // experts)
        grid, warps = (pieces_of(tokens, tile.tokens), experts), 4
    kernels.linear[(pieces_of(matrix.outputs, tile.outputs), *grid)](
        *(x, out, matrix.weight, gate and gate.weight, routes, tokens, matrix.inputs, matrix.outputs),
        *(_parameters(activation), activation.function, matrix.kind, gate and gate.kind, len(out) // len(x), *tile),
        num_warps=warps,
        num_stages=3,
    )


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int


def _tile_for(gpu: CudaDevice, dtype: torch.dtype, tokens: int) -> _Tile:
    """Three stages of each fit in the 99 KB of shared memory that sm_86, 89 and 120 have."""
    if not gpu.has_tensor_cores_for(dtype):
        return _Tile(16, 32, 32)
    return _Tile(16, 32, 256) if tokens <= 16 else _Tile(64, 64, 64)


def _by_cublas(x: Tensor, matrix: CudaMatrix, out: Tensor) -> Tensor:
    if not matrix.inputs:
        return out.zero_()
    if matrix.kind == "dense":
        return torch.mm(x, matrix.weight.items.T, out=out)
    step = max(1, _WIDENED_ITEMS // matrix.inputs // 256) * 256
    for first in range(0, matrix.outputs, step):
        widened = x.new_empty(min(step, matrix.outputs - first), matrix.inputs)
        out[:, first : first + step] = x @ look_up(matrix, widened, None, None, first, 1.0).T
    return out


def _parameters(activation: Activation) -> tuple[float, ...] | None:
    return tuple(map(float, activation.parameters)) or None
