"""The Triton kernels under a model's own code."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardwise.backends.cuda import matrices
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.interface import Backend, Projection
from shardwise.distributed.collectives.communicator import Communicator


@dataclass
class CudaKernels:
    backend: Backend
    activation_dtype: torch.dtype
    _gpu: CudaDevice
    _communicator: Communicator

    def multiply(self, x: Tensor, matrix: matrices.CudaMatrix, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            matrix = replace(matrix, weight=matrix.weight._replace(bias=bias.float().contiguous()))
        rows = x.to(matrix.weight.items.dtype if matrix.kind == "dense" else self.activation_dtype).contiguous()
        return matrices.project(self._gpu, rows, Projection(matrix)).to(x.dtype)

    def look_up(self, ids: Tensor, table: matrices.CudaMatrix) -> Tensor:
        out = self._gpu.empty(len(ids), table.inputs, dtype=self.activation_dtype)
        # The kernel would take a negative id for a row of the last step's samples, so none is ever read.
        rows = ids.masked_fill((ids < 0) | (ids > table.outputs), table.outputs).int()
        return matrices.look_up(table, out, rows, rows, 0, 1.0) if len(ids) else out

    def all_reduce(self, partial: Tensor) -> Tensor:
        return self._communicator.all_reduce(partial.contiguous()) if partial.numel() else partial
