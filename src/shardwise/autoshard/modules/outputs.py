"""The tensors in a model's inputs and outputs, and the caches among them."""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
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


def tensors_in(value: Any, parents: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """Caches aside."""
    if isinstance(value, Tensor):
        yield value
    elif (children := _children(value)) and id(value) not in parents:
        for each in children:
            yield from tensors_in(each, (*parents, id(value)))


def _children(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return [each for key, each in value.items() if key not in cache_fields(value)]
    is_data = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType) or is_cache(value))
    return list(vars(value).values()) if is_data else ()
