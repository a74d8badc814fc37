"""Plain PyTorch under a model's own code."""

from collections.abc import Sequence

from torch import Tensor

from shardwise.backends.interface import Backend
from shardwise.backends.reference.matrices import Groups, Stack, TorchMatrix
from shardwise.backends.reference.workspace import Workspace, cast


class ReferenceKernels:
    def __init__(self, backend: Backend, workspace: Workspace) -> None:
        self.backend, self.activation_dtype, self._workspace = backend, workspace.dtype, workspace

    def multiply(self, x: Tensor, matrix: TorchMatrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix.weight, Tensor):
            return cast(TorchMatrix(matrix.weight, bias)(x), x.dtype)
        product = matrix.weight.multiply(x, x.dtype)  # a module may keep some layers in another dtype
        return product if bias is None else product.add_(bias)

    def multiply_chosen(self, x: Tensor, stack: Sequence[TorchMatrix], choices: Tensor) -> Tensor:
        if len(stack) == 1:
            return self.multiply(x, stack[0])
        groups = Groups(choices.clamp(min=0), len(stack))
        product = self._workspace.once(Stack, stack)(x.index_select(0, groups.order), groups)
        return groups.unsorted(cast(product, x.dtype))

    def look_up(self, ids: Tensor, table: TorchMatrix) -> Tensor:
        return table.look_up(ids).to(self.activation_dtype)

    def dequantize(self, matrix: TorchMatrix, rows: range) -> Tensor:
        return matrix.weight[rows.start : rows.stop]

    def all_reduce(self, partial: Tensor) -> Tensor:
        return self._workspace.communicator.all_reduce(partial)
