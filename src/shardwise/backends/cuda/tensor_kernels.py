"""The Triton kernels under a model's own code."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shardwise.backends.cuda import matrices
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.cuda.experts import by_format
from shardwise.backends.cuda.kernels.routing import list_choices
from shardwise.backends.interface import Backend, Projection
from shardwise.distributed.collectives.communicator import Communicator


@dataclass
class CudaKernels:
    backend: Backend
    activation_dtype: torch.dtype
    _gpu: CudaDevice
    _communicator: Communicator
    _stacks: dict[int, tuple[object, list[Projection]]] = field(default_factory=dict)  # holds each, to keep its id

    def multiply(self, x: Tensor, matrix: matrices.CudaMatrix, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            matrix = replace(matrix, weight=matrix.weight._replace(bias=bias.float().contiguous()))
        return matrices.project(self._gpu, self._as_rows(x, matrix), Projection(matrix)).to(x.dtype)

    def multiply_chosen(self, x: Tensor, stack: Sequence[matrices.CudaMatrix], choices: Tensor) -> Tensor:
        gpu, count, first = self._gpu, len(x), stack[0]
        if not count * first.outputs * first.inputs:
            return x.new_zeros(count, first.outputs)
        if id(stack) not in self._stacks:
            self._stacks[id(stack)] = stack, by_format(gpu, [Projection(each) for each in stack])
        rows = self._as_rows(x, first)
        lists, counts = (gpu.empty(size, dtype=torch.int32) for size in (len(stack) * count, len(stack)))
        routes = matrices.Routes(choices.int().contiguous(), lists, counts)
        tokens = count if matrices.groups_choices(count, len(stack)) else 1
        if tokens > 1:
            list_choices[(len(stack),)](routes, count, 1, 1024)
        out = rows.new_empty(count, first.outputs)
        for projection in self._stacks[id(stack)][1]:
            matrices.multiply(gpu, rows, out, projection, tokens, routes)
        return out.to(x.dtype)

    def look_up(self, ids: Tensor, table: matrices.CudaMatrix) -> Tensor:
        out = self._gpu.empty(len(ids), table.inputs, dtype=self.activation_dtype)
        # The kernel would take a negative id for a row of the last step's samples, so none is ever read.
        rows = ids.masked_fill((ids < 0) | (ids > table.outputs), table.outputs).int()
        return matrices.look_up(table, out, rows, rows, 0, 1.0) if len(ids) else out

    def all_reduce(self, partial: Tensor) -> Tensor:
        return self._communicator.all_reduce(partial.contiguous()) if partial.numel() else partial

    def _as_rows(self, x: Tensor, matrix: matrices.CudaMatrix) -> Tensor:
        return x.to(matrix.weight.items.dtype if matrix.kind == "dense" else self.activation_dtype).contiguous()
