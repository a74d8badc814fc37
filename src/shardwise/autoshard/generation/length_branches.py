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

    def note(self, bound: Any) -> None:
        frame = sys._getframe(2)
        is_models = origin_of(frame.f_globals.get("__name__", "")) in ("user", "library")
        if is_models and type(bound) in (int, float) and 1 < bound <= self._context and self._is_watching():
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
        count.branches.note(other)
        return compare(int(count), int(other) if isinstance(other, _Count) else other)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv"):
    setattr(_Count, f"__{_name}__", _comparing(getattr(operator, _name)))
