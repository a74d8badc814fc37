"""Plain PyTorch under a model's own code."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.backends.interface import Backend
from shardwise.backends.reference.operations import TorchMatrix
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.tensors import all_reduce


@dataclass
class ReferenceKernels:
    backend: Backend
    activation_dtype: torch.dtype
    _group: ProcessGroup

    def multiply(self, x: Tensor, matrix: TorchMatrix, bias: Tensor | None = None) -> Tensor:
        return matrix._replace(bias=bias)(x).to(x.dtype)

    def multiply_chosen(self, x: Tensor, stack: Sequence[TorchMatrix], choices: Tensor) -> Tensor:
        out = x.new_zeros(len(x), stack[0].outputs)
        for choice in choices.unique().tolist():
            out[choices == choice] = self.multiply(x[choices == choice], stack[choice])
        return out

    def look_up(self, ids: Tensor, table: TorchMatrix) -> Tensor:
        is_held = (ids >= 0) & (ids < table.outputs)
        out = torch.zeros(len(ids), table.weight.shape[1], dtype=self.activation_dtype, device=ids.device)
        out[is_held] = table.weight[ids[is_held]].to(out.dtype)
        return out

    def all_reduce(self, partial: Tensor) -> Tensor:
        return all_reduce(self._group, partial)
