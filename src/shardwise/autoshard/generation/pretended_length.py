"""Looking for arithmetic on the number of a step's tokens that has an effect only in a long text.

Python's `math` and its floats read a number without asking its class, so no watched integer can see that.
"""

import math
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.global_tensor.torch_ops import has_pointwise_tag, name_of
from shardwise.nn.watch import origin_of

_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.__len__, Tensor.numel}  # type: ignore[attr-defined]
_TAKING_VALUES = {"tensor", "as_tensor", "scalar_tensor", "new_tensor"}


class PretendedLength(TorchFunctionMode):
    """The model's code reads a length near `context` from its short tensors, and may pass that back as a size.

    Unless it uses the number for anything else, its results stay the same.
    """

    def __init__(self, tokens: int, context: int, mixers: Iterable[nn.Module]) -> None:
        """The `mixers` read the true length, which they pad and cut into chunks."""
        super().__init__()
        self._tokens, self._is_in_mixer = tokens, False
        for mixer in mixers:
            mixer.register_forward_pre_hook(lambda *_: setattr(self, "_is_in_mixer", True))
            mixer.register_forward_hook(lambda *_: setattr(self, "_is_in_mixer", False))
        below = range(context - 2, 1, -1)  # the model may use context - 1 for something else
        self._pretended = next(n for n in below if all(n % d for d in range(2, math.isqrt(n) + 1)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if self._is_in_mixer or not _is_models_call():
            return func(*args, **kwargs)
        if name not in _TAKING_VALUES and not has_pointwise_tag(name.strip("_")):
            args, kwargs = _rescaled((args, kwargs), self._pretended, self._tokens)
        result = func(*args, **kwargs)
        return _rescaled(result, self._tokens, self._pretended) if func in _SIZES else result


def _rescaled(value: Any, old: int, new: int) -> Any:
    """With `new` in place of each factor `old`."""
    if type(value) is int:
        return _rescaled(value // old, old, new) * new if value and not value % old else value
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_rescaled(each, old, new) for each in value])
    if type(value) is dict:
        return {key: _rescaled(each, old, new) for key, each in value.items()}
    if type(value) is slice:
        return slice(*_rescaled((value.start, value.stop, value.step), old, new))
    return value


def _is_models_call() -> bool:
    origins = (origin_of(frame.f_globals.get("__name__", "")) for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return next((each for each in origins if each != "torch"), "") in ("user", "library")
