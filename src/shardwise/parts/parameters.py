"""A split parameter. The model's own code sees its slice, and any other code the whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import InvalidArgument
from shardwise.parts.marks import Part, as_local, mark, marked_kind
from shardwise.parts.placements import Slices
from shardwise.parts.scope import is_called_by_plumbing, scope


@dataclass(frozen=True)
class Split:
    slices: Slices
    readers: tuple[nn.Module, ...] = ()  # if not the whole model's code, then only theirs sees the slice

    def shows_slice(self) -> bool:
        if scope.running and (not self.readers or scope.running[-1] in self.readers):
            return True
        return is_called_by_plumbing()


class SplitParameter(Part, nn.Parameter):
    unmarked = nn.Parameter

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.data!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        slices = vars(self)["_split"].slices
        if slices.keeps_shape:
            with as_local():
                memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
            mark_parameter(memo[id(self)], slices)
        else:  # no model's code will read it, nor correct its gradient
            memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.detach(), self.requires_grad)


def mark_parameter(parameter: Tensor, slices: Slices, readers: tuple[nn.Module, ...] = ()) -> None:
    """It may also be a buffer, or the DTensor in which FSDP keeps a parameter's rows."""
    if not isinstance(parameter, Part):
        parameter.__class__ = SplitParameter if type(parameter) is nn.Parameter else marked_kind(type(parameter))
    parameter.__dict__["_split"] = Split(slices, readers)


def split_of(tensor: Tensor) -> Split | None:
    return tensor.__dict__.get("_split")


def held_values(tensor: Any) -> Tensor:
    """Out of FSDP's DTensor, if it is one."""
    own: Tensor = getattr(tensor, "_local_tensor", tensor)
    return own


def as_part(parameter: Tensor, operation: str) -> Any:
    """`parameter` is unmarked. The result is a view, through which gradients and changes reach it."""
    own, slices = held_values(parameter), parameter.__dict__["_split"].slices
    if own is parameter:
        return mark(own.view_as(own), slices)
    if parameter.requires_grad and torch.is_grad_enabled() and operation not in ("detach", "__repr__"):
        raise InvalidArgument(
            f"With zero=2 or 3, a weight gets gradients only inside the model's call, so {operation} cannot take one "
            "outside it. Use zero=1, or do this under torch.no_grad()."
        )
    with as_local():
        return mark(own.detach(), slices)
