"""Weights on the device, and choosing how to multiply by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda import tiles
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import linear as kernels
from shardwise.backends.cuda.kernels import matrix_vector as vector_kernels
from shardwise.backends.cuda.kernels.activations import arguments_of
from shardwise.backends.interface import Activation, Projection

_FEW_TOKENS = 128  # with more, widening quantized weights for cuBLAS is cheaper than widening them for each tile
_WIDENED_ITEMS = 1 << 25  # at once
_UNGROUPED_SHARE = 0.2  # of the experts; so few choices rarely fall on the same one


class Weight(NamedTuple):
    """What the kernels take. The items of a quantized weight are the rows of `planes.py`."""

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
    rows = 4 if ids is None else 1
    kernels.look_up[pieces_of(len(out), rows), pieces_of(table.weight.depth, width)](
        ids, sampled, out, table.weight, first, table.outputs, len(out), table.inputs, scale, table.kind, rows, width
    )
    return out


def as_dense(matrix: CudaMatrix, like: Tensor) -> Tensor:
    """Its values, which are widened for this one use if it is quantized."""
    if matrix.kind == "dense":
        return matrix.weight.items
    return look_up(matrix, like.new_empty(matrix.outputs, matrix.inputs), None, None, 0, 1.0)


def is_in_one_launch(gpu: CudaDevice, dtype: torch.dtype, tokens: int, matrix: CudaMatrix) -> bool:
    """One token is bound by reading the weights, which our kernel does with no launch for its epilogue."""
    return tokens == 1 or (matrix.kind != "dense" and tokens <= _FEW_TOKENS and gpu.has_tensor_cores_for(dtype))


def project(gpu: CudaDevice, x: Tensor, projection: Projection, beside: Sequence[CudaMatrix] = ()) -> Tensor:
    """The results of the matrices `beside` follow its own. That takes `is_in_one_launch`, and no activation."""
    matrix, gate = projection.matrix, projection.gate
    out = gpu.empty(len(x), sum(each.outputs for each in (matrix, *beside)), dtype=x.dtype)
    if not out.numel():
        return out
    if is_in_one_launch(gpu, x.dtype, len(x), matrix):
        multiply(gpu, x, out, projection, len(x), beside=beside)
        return out
    _by_cublas(x, matrix, out)
    if projection.activation or matrix.weight.bias is not None:
        gates = gate and _by_cublas(x, gate, torch.empty_like(out))[None]
        finish(out, out[None], gates, projection.activation, (matrix.weight.bias, gate and gate.weight.bias))
    return out


def groups_choices(choices: int, experts: int) -> bool:
    """Whether to list each expert's tokens, so that it is read once. If not, `multiply` is told of one token."""
    return choices > _UNGROUPED_SHARE * experts


def multiply(
    gpu: CudaDevice,
    x: Tensor,
    out: Tensor,
    projection: Projection,
    tokens: int,
    routes: Routes | None = None,
    beside: Sequence[CudaMatrix] = (),
) -> None:
    matrices, gate, activation = [projection.matrix, *beside], projection.gate, projection.activation
    is_dense, inputs = projection.matrix.kind == "dense", x.shape[1]
    if tokens == 1:
        tile = tiles.for_one_token(gpu, is_dense, inputs)
        weights, sizes, kinds, programs = _side_by_side(matrices, tile)
        vector_kernels.matrix_vector[programs, len(out)](
            *(x, out, weights, gate and gate.weight, routes and routes.choices, inputs, sizes),
            *(*arguments_of(activation), kinds, gate and gate.kind, len(out) // len(x), tile.outputs, tile.inputs),
            num_warps=tile.warps,
        )
    elif routes:
        tile = tiles.for_experts(gpu, x.dtype, is_dense, len(out) // len(routes.counts))
        _by_tiles(x, out, matrices, gate, activation, tokens, tile, routes)
    else:
        width, matrices = out.shape[1], [*matrices, gate] if gate else matrices
        tile = tiles.for_tokens(gpu, x.dtype, tokens, sum(each.outputs for each in matrices), inputs)
        if tile.parts == 1 and not gate:
            _by_tiles(x, out, matrices, None, activation, tokens, tile)
            return
        products = gpu.empty(tile.parts, tokens, 2 * width if gate else width)
        _by_tiles(x, products, matrices, None, None, tokens, tile)
        finish(out, products, gate and products[..., width:], activation)


def _side_by_side(matrices: Sequence[CudaMatrix], tile: tiles.Tile) -> tuple[Any, ...]:
    """Their weights, outputs and kinds, and the number of tiles across them all."""
    weights, sizes, kinds = zip(*((each.weight, each.outputs, each.kind) for each in matrices), strict=True)
    return weights, sizes, kinds, sum(pieces_of(size, tile.outputs) for size in sizes)


def _by_tiles(
    x: Tensor,
    out: Tensor,
    matrices: Sequence[CudaMatrix],
    gate: CudaMatrix | None,
    activation: Activation | None,
    tokens: int,
    tile: tiles.Tile,
    routes: Routes | None = None,
) -> None:
    weights, sizes, kinds, programs = _side_by_side(matrices, tile)
    choices, experts = out.shape[-2], len(routes.counts) if routes else 1
    runs = min(choices, (choices + experts * (tile.tokens - 1)) // tile.tokens)  # each expert's last may be short
    kernels.linear[programs, runs, tile.parts](
        *(x, out, weights, gate and gate.weight, routes, experts, tokens, x.shape[1], sizes),
        *(*arguments_of(activation), kinds, gate and gate.kind, choices // len(x), power_of_two(experts), *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def finish(
    out: Tensor,
    products: Tensor,
    gates: Tensor | None,
    activation: Activation | None,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    (parts, tokens, stride), outputs = products.shape, out.shape[1]
    most_parts, width = (1, 1024) if parts == 1 else (tiles.MOST_PARTS, 512)
    kernels.epilogue[tokens, pieces_of(outputs, width)](
        out, products, gates, *biases, parts, stride, outputs, *arguments_of(activation), most_parts, width
    )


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
