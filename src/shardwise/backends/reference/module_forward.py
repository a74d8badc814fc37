"""A model's own code as a forward of the reference backend."""

from torch import Tensor

from shardwise.backends.interface import Attention
from shardwise.backends.reference.operations import TorchOperations
from shardwise.backends.tensor_kernels import ModuleForward


def run_module(forward: ModuleForward, ops: TorchOperations) -> Tensor:
    return forward(_InAnyDtype(ops)).float()


class _InAnyDtype:
    """The operations themselves take float32."""

    def __init__(self, ops: TorchOperations) -> None:
        self._ops = ops
        self.token_ids, self.positions = ops.token_ids, ops.positions
        self.given, self.keep_outputs = ops.given, ops.keep_outputs

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._ops.attend(qkv.float(), attention).to(qkv.dtype)

    def capture(self, x: Tensor) -> None:
        self._ops.capture(x.float())

    def share(self, x: Tensor) -> None:
        self._ops.share(x.float())
