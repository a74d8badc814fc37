"""Seeing whether a call changes the module's attributes, which a compiled program would not do again."""

import pickle
import random
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from shardwise.sharding.regions import join, owner_of

_HOOKS = {name for name in vars(nn.Module()) if "hooks" in name}
_OPAQUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)  # their state is in no attribute


class State:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = self._contents()

    def changed(self, is_computing: bool) -> list[str]:
        """While they compute, transformers' modules keep only what they can work out again, such as tables."""
        before, after = self._before, self._contents()
        names = (name for name in before | after if not _same(before.get(name, []), after.get(name, [])))
        return [name for name in names if not (is_computing and self._is_transformers_own(name))]

    def _is_transformers_own(self, name: str) -> bool:
        package = type(self._model.get_submodule(owner_of(name))).__module__.partition(".")[0]
        return package in ("transformers", "transformers_modules") or name.endswith("_capturing_hooks_installed")

    def _contents(self) -> dict[str, list[Any]]:
        contents: dict[str, list[Any]] = {}
        for path, module in self._model.named_modules():
            attributes = {name: value for name, value in vars(module).items() if name not in _HOOKS}
            attributes |= attributes.pop("_parameters") | attributes.pop("_buffers")
            contents |= {join(path, name): list(_reachable(value, set())) for name, value in attributes.items()}
        return contents


def _reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    yield pickle.dumps(value) if isinstance(value, _OPAQUE) else value
    if id(value) in seen or isinstance(value, Tensor | ModuleType) or callable(value):
        return
    seen.add(id(value))
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for each in (*held.values(), *(value if isinstance(value, list | tuple | set | deque) else ())):
        yield from _reachable(each, seen)


def _same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new or (type(old) is type(new) and isinstance(old, int | float | str | bytes) and old == new)
        for old, new in zip(before, after, strict=True)
    )
