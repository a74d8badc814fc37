"""One rank's channels of an activation, once they have left the model's call, as through a hook that keeps them."""

import sys
import traceback
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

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
_KEEPING_CACHES = ("shardwise.", "transformers.", "transformers_modules.", "peft.")
_SAFE_FOR_HEADS = ("__repr__", "__format__", "__reduce_ex__", "shape", "size", "__len__")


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


class OwnHeads(Tensor):
    """In a cache. transformers may crop or reorder it, and anyone may copy it or pass it back to the model."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        is_exempt = name in FACTS or name in _SAFE_FOR_HEADS
        is_allowed = is_exempt or scope.is_in_model or is_elementwise(name) or name == "__deepcopy__"
        if not (is_allowed or _keeps_heads(name, args) or _caller().startswith(_KEEPING_CACHES) or _is_pickling()):
            raise InvalidArgument(
                f"This tensor is from a cache that has only this rank's heads, and {name.strip('_')} would take them "
                "for all. Use the cache's own methods, such as crop, or remove the attention's region from the plan."
            )
        if scope.is_in_model:  # other classes, such as a grid's, must see the call
            return _on_plain_tensors(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            result = args[0].detach().clone() if name == "__deepcopy__" else func(*args, **kwargs or {})
        if not is_exempt:
            map_tensors(result, lambda each: _confine(each, OwnHeads))
        return result


torch.serialization.add_safe_globals([OwnHeads])


def _keeps_heads(name: str, args: Any) -> bool:
    """Cutting or repeating the rows and tokens of a [rows, heads, tokens, width] tensor, as to reuse a prefix."""
    if name not in ("__getitem__", "expand") or len(args) < 2 or args[0].ndim != 4:
        return False
    given = tuple(args[1]) if isinstance(args[1], tuple | list) else args[1:]
    if name == "expand":
        return len(given) == 4 and given[1] == -1
    if given and given[0] is Ellipsis:
        given = (*[slice(None)] * (5 - len(given)), *given[1:])
    return all(isinstance(each, slice) for each in given) and given[1:2] in ((), (slice(None),))


def _on_plain_tensors(func: Any, args: Any, kwargs: Any) -> Any:
    confined: list[Any] = [each for each in tree_leaves((args, kwargs)) if type(each) is OwnHeads]
    try:
        for each in confined:
            each.__class__ = Tensor
        return func(*args, **kwargs)
    finally:
        for each in confined:
            each.__class__ = OwnHeads


def _confine(tensor: Tensor, kind: type[Tensor] = OwnChannels) -> None:
    """Weights and a grid's tensors have classes of their own."""
    if type(tensor) is Tensor:
        tensor.__class__ = kind
    elif type(tensor) is GlobalTensor and not parameter_shard(tensor):
        tensor.__class__ = global_class(kind)


def confine_all(tensors: Iterable[Tensor], but: Iterable[Tensor] = (), kind: type[Tensor] = OwnChannels) -> None:
    exempt = set(map(id, but))
    for tensor in tensors:
        if id(tensor) not in exempt:
            _confine(tensor, kind)


@cache
def is_elementwise(name: str) -> bool:
    name = name.strip("_")
    return (name != "equal" and has_pointwise_tag(name)) or name in _ELEMENTWISE.split()


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))


def _is_pickling() -> bool:
    """That gathers the rows of the replicas first."""
    return any(frame.f_code.co_name == "__reduce_ex__" for frame, _ in traceback.walk_stack(None))
