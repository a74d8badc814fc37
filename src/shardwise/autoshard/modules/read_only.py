"""A view of a quantized weight's dequantized copy. The kernels would not see a write to it."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from shardwise.errors import InvalidArgument

_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow))__")


class ReadOnly(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, cls) for each in written_by(func, args, kwargs)):
            refuse_writing()
        with torch._C.DisableTorchFunctionSubclass():
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            return protect_views(func(*args, **kwargs), given)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """`nn.init` passes its tensor as a keyword."""
    is_in_place = _IN_PLACE.fullmatch(getattr(func, "__name__", "")) or kwargs.get("inplace")
    return tree_leaves([kwargs.get("out"), [args[:1], kwargs.get("tensor")] if is_in_place else ()])


def protect_views(result: Any, copies: Sequence[Tensor]) -> Any:
    """Whatever in `result` shares the memory of one of the `copies` becomes read-only."""

    def is_view(tensor: Tensor) -> bool:
        return any(torch._C._is_alias_of(tensor, each) for each in copies)  # type: ignore[attr-defined]

    def protected(value: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if type(value) is Tensor and is_view(value):
                value = value.as_subclass(ReadOnly)
            elif isinstance(value, np.ndarray) and isinstance(value.base, Tensor):
                value.flags.writeable = not is_view(value.base)
        return value

    if not copies:
        return result
    return tree_map(protected, result) if type(result) in (tuple, list) else protected(result)


def refuse_writing() -> NoReturn:
    raise InvalidArgument("A quantized weight cannot be changed in place. Leave quantize out.")
