"""A gated delta net or Mamba-2 layer, with its vectors on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.batch import Batch
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import chunked_recurrence as chunked_kernels
from shardwise.backends.cuda.kernels import recurrence as kernels
from shardwise.backends.interface import Recurrence

_STATE_ITEMS = 2048  # that one warp keeps in its registers, with no barrier in its sums
_RUN_TOKENS = 32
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


class _Runs(NamedTuple):
    """By token and head. The matrices have a column for each token of its run."""

    scores: Tensor  # from the updates to the results
    solvers: Tensor | None  # from the errors of the run's first state to the updates, for the delta rule
    factors: Tensor  # of the state over the whole run, of query @ state, of the update, and of key @ state


class CudaRecurrence:
    def __init__(self, gpu: CudaDevice, recurrence: Recurrence) -> None:
        self._gpu, self._heads = gpu, recurrence.heads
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
        inputs = _Inputs(qkv, qkv.stride(0), steps, steps.stride(0), steps.shape[1] - self._heads)
        if len(batch.prompts):
            self._run_prompts(inputs, batch, out)
        rows = power_of_two(layer.key_dim)
        columns = min(power_of_two(layer.value_dim), max(4, _STATE_ITEMS // rows))
        kernels.recur[pieces_of(layer.value_dim, columns), self._heads, len(batch.sequences) // 2](
            inputs, layer, batch.sequences, batch.segments, out, rows, columns, num_warps=1
        )
        return out

    def _run_prompts(self, inputs: _Inputs, batch: Batch, out: Tensor) -> None:
        gpu, layer, heads, tokens = self._gpu, self._layer, self._heads, len(out)
        has_tensor_cores, rows = gpu.has_tensor_cores_for(out.dtype), max(_LEAST_DOT, power_of_two(layer.key_dim))
        # A state may be too large for float16.
        dtype = out.dtype if has_tensor_cores and out.dtype == torch.bfloat16 else torch.float32
        run_tokens = _LEAST_DOT if dtype == torch.float32 or rows > 256 else _RUN_TOKENS
        scores = gpu.empty(tokens, heads, run_tokens, dtype=dtype)
        runs = _Runs(scores, torch.empty_like(scores) if layer.skips is None else None, gpu.empty(tokens, heads, 4))
        arguments = inputs, layer, batch.prompts, batch.segments, runs
        precision = "tf32" if has_tensor_cores else "ieee"
        turns = min(pieces_of(tokens, run_tokens), max(1, 8 * gpu.processors // heads))
        chunked_kernels.prepare_runs[turns, heads](
            *arguments, rows, run_tokens, precision, num_warps=8 if dtype == torch.float32 else 2, num_stages=1
        )
        columns = _LEAST_DOT  # with more, every warp would hold all the keys
        slices = pieces_of(layer.value_dim, columns)
        at_once = min(len(batch.prompts) // 2, pieces_of(2 * gpu.processors, slices * heads))
        chunked_kernels.recur_runs[slices, heads, at_once](
            *(*arguments, out, rows, columns, run_tokens, precision),
            num_warps=8 if dtype == torch.float32 else 4,
            num_stages=1 if dtype == torch.float32 else 3,
        )
