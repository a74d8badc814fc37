"""Looking for code that branches on the number of its tokens. In a packed step, that is no sequence's length."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise.nn.watch import origin_of

_SIZES = {Tensor.shape.__get__, Tensor.size}  # type: ignore[attr-defined]


class LengthBranches(TorchFunctionMode):
    """It hands out that number as an integer which notices what it is compared with."""

    def __init__(self, tokens: int, context: int, is_watching: Callable[[], bool]) -> None:
        super().__init__()
        self.found: str | None = None
        self._tokens, self._context, self._is_watching = tokens, context, is_watching

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _SIZES:
            return result
        if isinstance(result, int):
            return self._marked(result)
        return torch.Size(list(map(self._marked, result)))

    def note(self, count: "_Count", bound: Any) -> None:
        frame = sys._getframe(2)
        if type(bound) not in (int, float) or origin_of(frame.f_globals.get("__name__", "")) not in ("user", "library"):
            return
        # A size that was computed from the number may be checked against one that has lost the mark.
        is_threshold = bound <= self._context if int(count) == self._tokens else bound != int(count)
        if bound > 1 and is_threshold and self._is_watching():
            self.found = f"{frame.f_code.co_qualname} compares the number of its tokens with {bound}"

    def _marked(self, size: int) -> int:
        return _Count(size, self) if size == self._tokens else size


class _Count(int):
    branches: LengthBranches
    __hash__ = int.__hash__

    def __new__(cls, value: int, branches: LengthBranches) -> "_Count":
        count = super().__new__(cls, value)
        count.branches = branches
        return count

    def __deepcopy__(self, _memo: Any) -> "_Count":
        return self


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[_Count, Any], Any]:
    def method(count: _Count, other: Any) -> Any:
        count.branches.note(count, other)
        return compare(int(count), int(other) if isinstance(other, _Count) else other)

    return method


def _computing(compute: Callable[[Any, Any], Any]) -> Callable[[_Count, Any], Any]:
    def method(count: _Count, other: Any) -> Any:
        return _Count(compute(int(count), int(other)), count.branches) if isinstance(other, int) else NotImplemented

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv", "truediv"):
    setattr(_Count, f"__{_name}__", _comparing(getattr(operator, _name)))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul"):
    setattr(_Count, f"__{_name}__", _computing(getattr(int, f"__{_name}__")))
