"""One rank's channels of an activation, once they have left the model's call, as through a hook that keeps them."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.parameters import parameter_shard
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.tensor import GlobalTensor, global_class, map_tensors
from shardwise.global_tensor.torch_ops import has_pointwise_tag, name_of
from shardwise.nn.watch import FACTS

_ELEMENTWISE = """
    data detach clone contiguous to type type_as float half bfloat16 double cpu cuda dropout masked_fill gelu silu relu
    leaky_relu softplus zeros_like ones_like empty_like full_like rand_like randn_like zero fill normal uniform copy
    radd rsub rmul rdiv rtruediv truediv rpow iadd isub imul idiv itruediv invert and or requires_grad
"""
_PASSING_ON = ("torch.", "shardwise.global_tensor", __name__)
_KNOWING = ("shardwise.", "transformers.cache_utils", "transformers.generation")


class OwnChannels(Tensor):
    """It can go through elementwise operations and back into the model. Anything else would take it for the whole."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        is_exempt = scope.is_in_model or name in FACTS or name == "__repr__" or _caller().startswith(_KNOWING)
        if not is_exempt and not is_elementwise(name) and name != "grad":
            raise InvalidArgument(
                f"This tensor comes from inside a split region, so it has only this rank's channels, and "
                f"{name.strip('_')} would take them for all. Use the input or output of the module around the region, "
                "or remove that region from the plan."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if not is_exempt:
            map_tensors(result, _confine)
        return result


def _confine(tensor: Tensor) -> None:
    """Weights and a grid's tensors have classes of their own."""
    if type(tensor) is Tensor:
        tensor.__class__ = OwnChannels
    elif type(tensor) is GlobalTensor and not parameter_shard(tensor):
        tensor.__class__ = global_class(OwnChannels)


def confine_all(tensors: Iterable[Tensor], but: Iterable[Tensor] = ()) -> None:
    exempt = set(map(id, but))
    for tensor in tensors:
        if id(tensor) not in exempt:
            _confine(tensor)


@cache
def is_elementwise(name: str) -> bool:
    name = name.strip("_")
    return (name != "equal" and has_pointwise_tag(name)) or name in _ELEMENTWISE.split()


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))
