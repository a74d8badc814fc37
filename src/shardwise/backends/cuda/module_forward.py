"""A model's own code as a forward of the cuda backend."""

import torch
from torch import Tensor

from shardwise.backends.cuda.operations import CudaOperations, as_tensor
from shardwise.backends.interface import Attention
from shardwise.backends.tensor_kernels import ModuleForward


def run_module(forward: ModuleForward, dtype: torch.dtype, ops: CudaOperations) -> Tensor:
    return forward(_OnTensors(ops, dtype)).contiguous()


class _OnTensors:
    def __init__(self, ops: CudaOperations, dtype: torch.dtype) -> None:
        self._ops, self._dtype = ops, dtype
        self.token_ids, self.positions, self.capture, self.share = ops.token_ids, ops.positions, ops.capture, ops.share

    def given(self, width: int) -> Tensor:
        return as_tensor(self._ops.given(width)).clone()

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._ops.attend(qkv.to(self._dtype).contiguous(), attention).to(qkv.dtype)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return as_tensor(self._ops.keep_outputs(x))
