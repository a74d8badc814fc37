"""A split parameter. The model's own code sees its shard, and any other code the whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.placements import WeightShard
from shardwise.global_tensor.scope import is_called_by_internals, scope
from shardwise.global_tensor.tensor import GlobalTensor, as_local, from_local, global_class


@dataclass(frozen=True)
class ParameterShard:
    shards: WeightShard
    readers: tuple[nn.Module, ...] = ()  # if not the whole model's code, then only theirs sees the shard

    def shows_shard(self) -> bool:
        if scope.running and (not self.readers or scope.running[-1] in self.readers):
            return True
        return is_called_by_internals()


class ShardedParameter(GlobalTensor, nn.Parameter):
    local_class = nn.Parameter

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.data!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        shards = vars(self)["_shard"].shards
        if not shards.keeps_shape:  # no model's code will read it, nor correct its gradient
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        with as_local():
            copied = nn.Parameter(self.detach().clone(), self.requires_grad)
        make_global(copied, shards)
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.detach(), self.requires_grad)


def make_global(parameter: Tensor, shards: WeightShard, readers: tuple[nn.Module, ...] = ()) -> None:
    """It may also be a buffer, or the DTensor in which FSDP keeps a parameter's rows."""
    if not isinstance(parameter, GlobalTensor):
        parameter.__class__ = ShardedParameter if type(parameter) is nn.Parameter else global_class(type(parameter))
    parameter.__dict__["_shard"] = ParameterShard(shards, readers)


def parameter_shard(tensor: Tensor) -> ParameterShard | None:
    return tensor.__dict__.get("_shard")


def local_values(tensor: Any) -> Tensor:
    """Out of FSDP's DTensor, if it is one."""
    own: Tensor = getattr(tensor, "_local_tensor", tensor)
    return own


def as_global(parameter: Tensor, operation: str) -> Any:
    """`parameter` is unwrapped. The result is a view, through which gradients and changes reach it."""
    own, shards = local_values(parameter), parameter.__dict__["_shard"].shards
    if own is parameter:
        return from_local(own.view_as(own), shards)
    if parameter.requires_grad and torch.is_grad_enabled() and operation not in ("detach", "__repr__"):
        raise InvalidArgument(
            f"With zero=2 or 3, a weight gets gradients only inside the model's call, so {operation} cannot take one "
            "outside it. Use zero=1, or do this under torch.no_grad()."
        )
    with as_local():
        return from_local(own.detach(), shards)
