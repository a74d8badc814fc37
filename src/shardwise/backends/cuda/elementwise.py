"""The launches of gates and group norms."""

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.device import CudaDevice, pieces_of
from shardwise.backends.cuda.kernels import elementwise as kernels
from shardwise.backends.cuda.kernels.activations import arguments_of
from shardwise.backends.interface import Activation, GroupNorm
from shardwise.distributed.collectives.communicator import Communicator

_COLUMNS = 512  # at a time


def multiply(x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # Mamba-2's product can overflow before its norm
    out = torch.empty_like(x, dtype=dtype)
    if x.numel():
        kernels.multiply[len(x), pieces_of(x.shape[1], _COLUMNS)](
            x, gate, out, x.shape[1], *arguments_of(activation), gate.shape[1] == 1, _COLUMNS
        )
    return out


class GroupedNorm:
    def __init__(self, gpu: CudaDevice, norm: GroupNorm) -> None:
        self._gpu, self._norm, self._weight = gpu, norm, gpu.tensor(norm.weight)
        bounds = [(own.start, own.stop, counted.start, counted.stop, size) for own, counted, size in norm.groups]
        self._groups = gpu.tensor(np.array(bounds, np.int32))

    def __call__(self, x: Tensor, communicator: Communicator) -> Tensor:
        grid, width, sums = (len(x), len(self._norm.groups)), x.shape[1], None
        if not all(grid):
            return x
        if self._norm.is_split:
            sums = self._gpu.empty(*grid)
            kernels.group_squares[grid](x, self._groups, sums, width, _COLUMNS)
            sums = communicator.all_reduce(sums)
        out = x.clone() if width > len(self._weight) else torch.empty_like(x)
        kernels.group_norm[grid](x, self._groups, sums, self._weight, out, width, float(self._norm.epsilon), _COLUMNS)
        return out
