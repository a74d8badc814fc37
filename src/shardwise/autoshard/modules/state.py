"""Noticing that a Python value was changed in place, and repeating that change on another process's copy."""

import zlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.global_tensor.torch_ops import bytes_of

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)


def state_of(value: Any, depth: int = 4) -> Any:
    """Equal before and after, in one process, if nothing has changed."""
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, Tensor) and torch._is_functional_tensor(value):  # while it is traced, it counts no versions
        return id(value), torch._functionalize_has_data_mutation(value)  # type: ignore[attr-defined]
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else value._version, _checksum(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if depth and isinstance(value, Mapping):
        return [(state_of(key, 0), state_of(each, depth - 1)) for key, each in list(value.items())]
    if depth and isinstance(value, list | tuple | set | frozenset):
        return [state_of(each, depth - 1) for each in value]
    if depth and _is_record(value):
        return id(value), state_of(vars(value), depth)
    return id(value)


def is_plain(value: Any, depth: int = 4) -> bool:
    """Numbers and text, or containers of those."""
    if depth and type(value) in (list, tuple, set, frozenset, dict):
        return all(is_plain(each, depth - 1) for each in (value.items() if type(value) is dict else value))
    return isinstance(value, PLAIN)


def assign(old: Any, new: Any) -> Any:
    """Gives `old` the contents of `new` and returns it. Where that cannot be done in place, it returns `new`."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        old.detach().copy_(new)
    elif type(old) is not type(new):
        return new
    elif isinstance(old, np.ndarray):
        old[...] = new
    elif isinstance(old, torch.Generator):
        old.set_state(new.get_state())
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list):
        old[:] = new
    elif isinstance(old, tuple):
        if len(old) != len(new) or any([assign(a, b) is not a for a, b in zip(old, new, strict=True)]):  # noqa: C419
            return new
    elif _is_record(old):
        assign(vars(old), vars(new))
    else:
        return new
    return old


def _checksum(tensor: Tensor) -> int | None:
    """Edits through `.data` or NumPy count no version."""
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or not tensor.is_cpu or tensor.is_quantized:
        return None
    return zlib.crc32(bytes_of(tensor))


def _is_record(value: Any) -> bool:
    is_service = isinstance(value, ModuleType) or type(value).__module__ in ("logging", "threading", "_io")
    return hasattr(value, "__dict__") and not callable(value) and not is_service
