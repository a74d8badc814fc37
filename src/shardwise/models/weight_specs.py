"""The names that linears, norms and activations have in a checkpoint, and how they are stored."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardwise.backends.interface import Activation


@dataclass(frozen=True)
class LinearSpec:
    weight: str
    bias: str | None = None
    transposed: bool = False  # stored [inputs, outputs], as GPT-2's Conv1D is
    half: int | None = None  # which half of the outputs, where a gate and an up projection share the tensor
    inputs: range | None = None  # which, where it is a part of a tensor that ranks hold whole

    @property
    def bias_name(self) -> str:
        """Whether or not it has one."""
        return self.weight.removesuffix("weight") + "bias"


@dataclass(frozen=True)
class NormSpec:
    weight: str | None
    bias: str | None
    epsilon: float
    centered: bool
    weight_offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class ActivationSpec:
    fixed: Activation
    learned: tuple[tuple[str, tuple[int, ...]], ...] = ()  # name and shape of one-item tensors, its parameters


class StateShape(NamedTuple):
    """Of a recurrent state of one sequence, over all the ranks."""

    sizes: tuple[int, ...]
    axis: int  # along which the ranks split it


def with_biases(biases: Collection[str], *linears: LinearSpec) -> tuple[LinearSpec, ...]:
    """These run as one matrix, so all get a bias if `biases` names that of any."""
    gains = any(each.bias_name in biases for each in linears)
    return tuple(replace(each, bias=each.bias_name) if gains else each for each in linears)
