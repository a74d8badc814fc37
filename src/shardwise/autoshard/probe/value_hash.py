"""Hashing modules, their code and other Python values, so that another process gets the same hash for equal ones."""

import copyreg
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Iterable
from functools import _lru_cache_wrapper
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.code import unwrapped
from shardwise.autoshard.modules.code_search import cell_contents, home_of
from shardwise.autoshard.modules.state import PLAIN, is_plain
from shardwise.global_tensor.torch_ops import bytes_of
from shardwise.nn.watch import origin_of

_BY_REPR = {*PLAIN, range, torch.Size, torch.device, torch.layout, torch.memory_format, type(...)}
_DEPENDENCIES = ("huggingface_hub", "numpy")  # of transformers, whose configs hold their functions and scalars
_SALTED = "_original_object_hash"  # of a generation config: a hash() of its fields, which differs in every process
_MOST_BYTES = 1 << 28  # of one tensor


class Unhashable(Exception):
    """The value may depend on something that no hash of it would show."""


class ValueHash:
    """The tensors in `by_shape` count without their values."""

    def __init__(self, by_shape: Iterable[Tensor] = ()) -> None:
        self._by_shape = set(map(id, by_shape))
        self.homes: set[str] = set()  # the Python modules of the classes and functions so far
        self._parts: list[str] = []
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not reused

    def hexdigest(self) -> str:
        return hashlib.sha256(repr(self._parts).encode()).hexdigest()

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _BY_REPR:
            self._parts.append(repr(value))
        elif kind is tuple:
            self._add_all("tuple", *value)
        elif kind in (set, frozenset):
            self._add_all("set", *sorted(map(self._hash_apart, value)))
        elif isinstance(value, type):
            self._add_all("class", self._home(value.__module__), value.__qualname__)
        elif id(value) in self._seen:  # such as a tied weight, or a shared config
            self._add_all("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def add_code(self, value: Any) -> None:
        """What a library binds a name to. Its other objects hold state such as caches, so only their class counts."""
        value = unwrapped(value)
        if isinstance(value, staticmethod | classmethod):
            self.add_code(value.__func__)
        elif isinstance(value, property):
            self.add_code(value.fget)
        elif isinstance(value, _lru_cache_wrapper):
            self.add_code(value.__wrapped__)
        elif callable(value) or is_plain(value):
            self.add(value)
        else:
            self._parts.append(type(value).__qualname__)

    def _add_all(self, label: str, *values: Any) -> None:
        self._parts.append(f"<{label} {len(values)}>")
        for each in values:
            self.add(each)

    def _add_object(self, value: Any) -> None:
        if type(value) is list:
            self._add_all("list", *value)
        elif type(value) in (dict, OrderedDict):
            self._add_all("dict", *(pair for pair in value.items() if pair[0] != _SALTED))
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, nn.Module):
            self._add_all("module", type(value).__mro__, vars(value))
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, CodeType):
            place = value.co_qualname, value.co_firstlineno, value.co_linetable  # a plan's operations name their lines
            self._add_all("code", *place, value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, MethodType):
            self._add_all("method", value.__func__, value.__self__)
        elif isinstance(value, BuiltinFunctionType):
            owner = value.__self__
            self._add_all("builtin", value.__qualname__, owner.__name__ if isinstance(owner, ModuleType) else owner)
        elif isinstance(value, ModuleType):
            package = sys.modules[self._home(value.__name__).partition(".")[0]]
            self._add_all("import", value.__name__, str(vars(package).get("__version__")))
        elif hasattr(value, "__objclass__") and callable(value):  # a method of a built-in class
            self._add_all("slot", value.__objclass__, value.__name__)
        else:
            self._add_reduced(value)

    def _add_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
            raise Unhashable
        has_values = not tensor.is_meta and id(tensor) not in self._by_shape
        if has_values and tensor.nbytes > _MOST_BYTES:
            raise Unhashable
        values = hashlib.sha256(bytes_of(tensor)).hexdigest() if has_values else None
        self._add_all("tensor", type(tensor), tensor.shape, tensor.dtype, tensor.requires_grad, values, vars(tensor))

    def _add_function(self, function: FunctionType) -> None:
        self._add_all("function", self._home(home_of(function)), function.__code__)
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for each in (*held, *map(cell_contents, function.__closure__ or ())):
            self.add_code(each)

    def _add_reduced(self, value: Any) -> None:
        """By what a copy of it would be made from."""
        reduce: Any = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):  # the name of a global, which says nothing of its state
            raise Unhashable
        self._add_all("object", type(value), *parts[:3], *(list(each or ()) for each in parts[3:5]))

    def _hash_apart(self, value: Any) -> str:
        apart = ValueHash()
        apart.add(value)
        self.homes |= apart.homes
        return apart.hexdigest()

    def _home(self, module: str) -> str:
        """The user's or a checkpoint's own code can read anything, such as a file or a variable of a notebook."""
        if origin_of(module) == "user" and module.partition(".")[0] not in _DEPENDENCIES:
            raise Unhashable
        self.homes.add(module)
        return module
