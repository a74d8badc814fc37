"""A layer's experts, each matrix of all of them at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.interface import Mlp
from shardwise.backends.reference.activations import activated
from shardwise.backends.reference.matrices import Groups, Stack
from shardwise.backends.reference.workspace import upload


class Experts:
    def __init__(self, mlps: Sequence[Mlp], device: torch.device) -> None:
        is_held = np.array([mlp.up.matrix.outputs > 0 for mlp in mlps])
        self._held = held = [mlp for mlp in mlps if mlp.up.matrix.outputs]
        # Of each expert among those that this rank holds. The others come after them all.
        self._places = None if is_held.all() else upload(np.where(is_held, is_held.cumsum() - 1, len(held)), device)
        if held:
            self._up, self._down = Stack([mlp.up.matrix for mlp in held]), Stack([mlp.down.matrix for mlp in held])
            gates = [mlp.up.gate for mlp in held if mlp.up.gate]
            self._gate = Stack(gates) if gates else None

    def __call__(self, x: Tensor, choices: Tensor, weights: Tensor, weighs_inputs: bool) -> Tensor:
        """`choices` and `weights` are [tokens, chosen]."""
        if not self._held or not len(x):
            return torch.zeros_like(x)
        choices = choices if self._places is None else self._places[choices]
        groups = Groups(choices.flatten(), len(self._held))
        rows = x.index_select(0, groups.order // choices.shape[1])
        if weighs_inputs:
            rows = rows * weights.flatten()[groups.order, None]
        gate = self._gate(rows, groups) if self._gate else None
        inner = activated(self._up(rows, groups), gate, self._held[0].up.activation)
        results: Tensor = groups.unsorted(self._down(inner, groups)).unflatten(0, choices.shape)
        if self._places is not None:
            results.masked_fill_((choices == len(self._held))[..., None], 0)
        return (results.float() if weighs_inputs else results * weights[..., None]).sum(1)
