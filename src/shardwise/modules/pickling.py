"""Pickling the user's code for processes that never ran the user's imports."""

import sys
from types import FunctionType
from typing import Any

import cloudpickle


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Code travels by value unless a rank can import it, as it cannot a file that was loaded by its path."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and not _can_be_imported(value.__module__ or "__main__"):
            is_class = isinstance(value, type)
            return cloudpickle.cloudpickle._class_reduce(value) if is_class else self._dynamic_function_reduce(value)
        return super().reducer_override(value)


def _can_be_imported(module: str) -> bool:
    package = module.partition(".")[0]
    if package in (*sys.stdlib_module_names, "torch", "transformers", "shardwise", "numpy"):  # spares a search
        return True
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
