"""What a backend offers to a model's own code, which calls it with torch tensors, one operation at a time."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardwise.backends.interface import Attention, Backend, Matrix


class TensorKernels(Protocol):
    """`Backend.for_tensors` makes them. Results have the dtype of the rows that are given."""

    backend: Backend  # which holds the matrices
    activation_dtype: torch.dtype  # in which the engine runs a model's code

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """From [rows, inputs] to [rows, outputs]. The matrix has no bias of its own, since a model may change it."""

    def multiply_chosen(self, x: Tensor, stack: Sequence[Matrix], choices: Tensor) -> Tensor:
        """Row i times `stack[choices[i]]`. They have one shape and no bias, and come as the same list each time.

        On CPUs, a choice of -1 is for a row whose values don't matter.
        """

    def look_up(self, ids: Tensor, table: Matrix) -> Tensor:
        """From int64 [rows] to [rows, width], in `activation_dtype`. Ids outside the table give zeros."""

    def all_reduce(self, partial: Tensor) -> Tensor:
        """It may consume `partial`."""


class TrainingKernels(TensorKernels, Protocol):
    """They leave the inputs of quantized matrices unrounded, and give what a backward pass needs."""

    def dequantize(self, matrix: Matrix, rows: range) -> Tensor:
        """float32 [rows, inputs] of a quantized matrix, with any strides. The next call may overwrite it."""


class StepOperations(Protocol):
    """Those of `Operations` that depend on the step, on rows that are tensors."""

    def token_ids(self) -> Tensor:
        """int64 [tokens]. On a GPU, more tokens may follow those of the chunks."""

    def positions(self) -> Tensor:
        """int64 [tokens]."""

    def given(self, width: int) -> Tensor: ...

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor: ...

    def keep_outputs(self, x: Tensor) -> Tensor: ...

    def capture(self, x: Tensor) -> None: ...

    def share(self, x: Tensor) -> None: ...


ModuleForward = Callable[[StepOperations], Tensor]  # gives the logits
