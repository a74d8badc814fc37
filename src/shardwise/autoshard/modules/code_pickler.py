"""Pickling the user's code for processes that never ran the user's imports."""

import functools
import sys
from types import FunctionType
from typing import Any
from weakref import WeakSet

import cloudpickle

# cloudpickle gives a key to each class that it sends by value, and keeps it for each that it receives.
_KEYS = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
_OWN_CLASSES: WeakSet[type] = WeakSet()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Code travels by value unless a rank can import it, as it cannot a file that was loaded by its path."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value not in _KEYS:
            _OWN_CLASSES.add(value)
        if isinstance(value, type | FunctionType) and not can_be_imported(value.__module__ or "__main__"):
            is_class = isinstance(value, type)
            return cloudpickle.cloudpickle._class_reduce(value) if is_class else self._dynamic_function_reduce(value)
        if isinstance(value, functools._lru_cache_wrapper) and not can_be_imported(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def key_of_received(kind: type) -> str | None:
    """For a class that came by value: what its sender knows it by. Its qualified name was lost on the way."""
    return None if kind in _OWN_CLASSES else _KEYS.get(kind)


def sent_class(key: str, name: str) -> Any:
    """A notebook may have defined it anew since, and dropped the one that was sent."""
    return cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(key) or getattr(sys.modules["__main__"], name)


def can_be_imported(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "__main__":  # a rank's is another
        return False
    if package in (*sys.stdlib_module_names, "torch", "transformers", "shardwise", "numpy"):  # spares a search
        return True
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
