"""A gated delta net or Mamba-2 layer, with its vectors on the device."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardwise.backends.cuda.batch import Batch
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import recurrence as kernels
from shardwise.backends.interface import Recurrence

_RUN_TOKENS = 16  # more would not fit in the registers
_STATE_ITEMS = 4096  # that a program keeps in registers
_LEAST_DOT = 16  # of each side


class _Layer(NamedTuple):
    states: Tensor
    group_of: Tensor  # by head
    rates: Tensor
    step_biases: Tensor
    skips: Tensor | None
    key_dim: int
    value_dim: int
    key_width: int  # of all the groups
    least_step: float
    most_step: float


class _Inputs(NamedTuple):
    qkv: Tensor
    qkv_stride: int
    steps: Tensor
    steps_stride: int
    first_step: int  # its column


class CudaRecurrence:
    def __init__(self, gpu: CudaDevice, recurrence: Recurrence) -> None:
        self._gpu, self._heads, self._delta_rule = gpu, recurrence.heads, recurrence.delta_rule
        group_of = np.arange(recurrence.groups, dtype=np.int32).repeat(np.diff(recurrence.group_starts))
        self._layer = _Layer(
            recurrence.state.values,
            *(gpu.tensor(group_of), gpu.tensor(recurrence.rates), gpu.tensor(recurrence.step_biases)),
            None if recurrence.skips is None else gpu.tensor(recurrence.skips),
            *(recurrence.key_dim, recurrence.value_dim, recurrence.groups * recurrence.key_dim),
            *recurrence.step_limits,
        )

    def __call__(self, qkv: Tensor, steps: Tensor, batch: Batch) -> Tensor:
        layer = self._layer
        out = self._gpu.empty(len(qkv), self._heads * layer.value_dim, dtype=qkv.dtype)
        if not self._heads:
            return out
        rows = max(_LEAST_DOT, power_of_two(layer.key_dim))
        columns = max(_LEAST_DOT, min(power_of_two(layer.value_dim), _STATE_ITEMS // rows))
        inputs = _Inputs(qkv, qkv.stride(0), steps, steps.stride(0), steps.shape[1] - self._heads)
        run_tokens = _RUN_TOKENS if len(batch.tiles) else 1
        precision = "tf32" if self._gpu.has_tensor_cores_for(qkv.dtype) else "ieee"
        kernels.recur[len(batch.sequences) // 2, self._heads, pieces_of(layer.value_dim, columns)](
            *(inputs, layer, batch.sequences, batch.segments, out),
            *(self._delta_rule, rows, columns, run_tokens, precision),
            num_warps=8,
            num_stages=1,
        )
        return out
