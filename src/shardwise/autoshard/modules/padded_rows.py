"""Products that leave out the rows of a batch's padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.tensor_kernels import TensorKernels


class PaddedRows:
    def __init__(self, mask: Tensor, weights: set[int] | None, adds_noise: bool = False) -> None:
        """`mask` is [batch, length]. `weights` are the ids of the matrices that it concerns, or None for any."""
        self._mask, self._weights, self._adds_noise = mask, weights, adds_noise
        self._choices = mask.flatten().long() - 1
        self.met: set[int] = set()
        self.others: set[int] = set()  # which also multiply something else, whose shape may be the mask's next time

    def concern(self, x: Tensor, matrices: Sequence[Any]) -> bool:
        if x.shape[:-1] != self._mask.shape:
            self.others.add(id(matrices))
            return False
        return self._weights is None or id(matrices) in self._weights

    def multiply(self, kernels: TensorKernels, rows: Tensor, matrices: Sequence[Any], bias: Tensor | None) -> Tensor:
        """`matrices` has one. The other rows get some finite values."""
        self.met.add(id(matrices))
        product = kernels.multiply_chosen(rows, matrices, self._choices)
        if self._adds_noise:
            noise = torch.randn(product.shape, generator=torch.Generator().manual_seed(0), dtype=product.dtype)
            product = torch.where(self._mask.reshape(-1, 1), product, noise)
        return product if bias is None else product.add_(bias)
