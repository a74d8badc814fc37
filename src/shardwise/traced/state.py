"""Seeing whether a call changes the module's attributes, which a compiled program would not do again."""

from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from shardwise.sharding.regions import join

_HOOKS = {name for name in vars(nn.Module()) if "hooks" in name}


class State:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = self._contents()

    def changed(self) -> list[str]:
        before, after = self._before, self._contents()
        return [name for name in before | after if not _same(before.get(name, []), after.get(name, []))]

    def _contents(self) -> dict[str, list[Any]]:
        contents: dict[str, list[Any]] = {}
        for path, module in self._model.named_modules():
            attributes = {name: value for name, value in vars(module).items() if name not in _HOOKS}
            attributes |= attributes.pop("_parameters") | attributes.pop("_buffers")
            contents |= {join(path, name): list(_reachable(value, set())) for name, value in attributes.items()}
        return contents


def _reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    yield value
    if id(value) in seen or isinstance(value, Tensor | ModuleType) or callable(value):
        return
    seen.add(id(value))
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for each in (*held.values(), *(value if isinstance(value, list | tuple | set | deque) else ())):
        yield from _reachable(each, seen)


def _same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)
        for old, new in zip(before, after, strict=True)
    )
