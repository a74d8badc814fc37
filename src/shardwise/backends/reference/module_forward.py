"""A model's own code as a forward of the reference backend."""

from torch import Tensor

from shardwise.backends.interface import Attention
from shardwise.backends.reference.operations import TorchOperations
from shardwise.backends.tensor_kernels import ModuleForward


def run_module(forward: ModuleForward, ops: TorchOperations) -> Tensor:
    return forward(_InAnyDtype(ops))


class _InAnyDtype:
    """The operations may give float32 for rows of any dtype."""

    def __init__(self, ops: TorchOperations) -> None:
        self._ops = ops
        self.token_ids, self.positions = ops.token_ids, ops.positions
        self.given, self.keep_outputs = ops.given, ops.keep_outputs
        self.capture, self.share = ops.capture, ops.share

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._ops.attend(qkv, attention).to(qkv.dtype)
