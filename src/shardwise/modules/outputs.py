"""The tensors in a model's inputs and outputs, and the caches among them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

CACHE_FIELDS = ("cache", "past_key_values", "cache_params", "state", "mems")


def is_cache(value: object) -> bool:
    # By name, since the ranks of a plain module never import transformers.
    return any(each.__name__ == "Cache" and each.__module__.startswith("transformers") for each in type(value).__mro__)


def cache_fields(value: Any) -> list[str]:
    """The fields of a transformers output that hold what a later call continues from."""
    is_model_output = isinstance(value, Mapping) and hasattr(value, "to_tuple")
    # Asking the output about an older name would make transformers warn.
    return [field for field in CACHE_FIELDS if field in list(value)] if is_model_output else []


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Caches aside."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
    elif isinstance(value, Mapping):
        yield from tensors_in([each for key, each in value.items() if key not in cache_fields(value)])
    elif (dataclasses.is_dataclass(value) or type(value).__name__ == "SimpleNamespace") and not is_cache(value):
        yield from tensors_in(getattr(value, "__dict__", {}))
