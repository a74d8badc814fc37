"""Finding the functions, methods and global values that a model's calls may use."""

import dis
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import _lru_cache_wrapper, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal

from torch import Tensor, nn

from shardwise.autoshard.modules.code_pickler import can_be_imported
from shardwise.nn.watch import origin_of

_FOLLOWED = (
    *("torch.nn.modules.", "torch.nn.functional", "transformers.models.", "transformers.modeling_"),
    *("transformers.activations", "transformers.cache_utils", "transformers.masking_utils", "transformers.loss."),
    *("transformers.pytorch_utils", "transformers.generation.utils", "transformers.generation.logits_process"),
    *("transformers.integrations.sdpa_attention", "transformers.integrations.moe"),
)
_OF_TORCH = ("torch", "torch.nn", "torch.linalg", "torch.special", "torch.fft")
_NOT_CALLED = {"__init__", "__new__", "from_pretrained", "save_pretrained", "__class__", "__dict__"}
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")
_WRAPPERS = (FunctionType, staticmethod, classmethod, property, partial, _lru_cache_wrapper)
MISSING = object()


@dataclass(frozen=True)
class Binding:
    """Where a name is bound, in a form that a rank can find too."""

    owner: Any  # an importable name, or a class or function that travels with the model
    name: str
    kind: Literal["attribute", "item", "global", "cell", "environment"] = "attribute"

    def __str__(self) -> str:
        if self.kind in ("global", "cell", "environment"):
            return self.name
        owner = self.owner.rpartition(":")[2] if isinstance(self.owner, str) else self.owner.__name__
        return f"{owner}[{self.name!r}]" if self.kind == "item" else f"{owner}.{self.name}"

    def getter(self) -> Callable[[], Any]:
        owner = self._resolved()
        if self.kind == "environment":
            return partial(os.getenv, self.name)
        if self.kind == "cell":
            return partial(cell_contents, self._cell())
        table = owner if self.kind == "item" else owner.__globals__ if self.kind == "global" else vars(owner)
        return partial(table.get, self.name, MISSING)

    def set(self, value: Any) -> None:
        if self.kind == "cell":
            self._cell().cell_contents = value
        elif self.kind == "global":
            self.owner.__globals__[self.name] = value
        elif self.kind == "environment" and value is None:
            os.environ.pop(self.name, None)
        elif self.kind == "environment":
            os.environ[self.name] = value
        elif self.getter()() is not value:  # an Enum refuses even its own member
            setattr(self._resolved(), self.name, value)

    def _resolved(self) -> Any:
        if not isinstance(self.owner, str):
            return self.owner
        module, _, name = self.owner.partition(":")  # pkgutil would refuse the hash in the name of a hub model's code
        return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)

    def _cell(self) -> Any:
        return self.owner.__closure__[self.owner.__code__.co_freevars.index(self.name)]


class CodeSearch:
    """Follows names from each forward. It does not know types, so a name stands for that method of every class."""

    def __init__(self, model: nn.Module) -> None:
        self.code: dict[Binding, None] = {}
        self.variables: dict[Binding, None] = {}
        self.classes: dict[type, None] = {}
        self.names, self.users_names = {"forward", "__call__", "generate"}, set[str]()
        self.names.update(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i"))
        self.functions: list[FunctionType] = []
        self._seen: set[int] = set()
        self._unread: list[FunctionType] = []
        kinds = {type(each) for each in model.modules()}
        self._packages = {each.__module__.partition(".")[0] for kind in kinds for each in kind.__mro__}
        configs = [vars(each).get("config") for each in model.modules()]
        keys = [getattr(each, "_attn_implementation", None) for each in configs]
        keys += [vars(each).get(name) for each in model.modules() for name in ("loss_type", "rope_type")]
        self._keys = {"eager", "sdpa", "ForCausalLM", *(each for each in keys if isinstance(each, str))}
        for kind in kinds:
            self._add_class(kind)
            if origin_of(kind.__module__) == "user":  # a handle offers all its methods
                self.names.update(name for name, each in vars(kind).items() if name[0] != "_" and is_code(each))
        self.classes[Tensor] = None
        for module in model.modules():
            for value in (*vars(module).values(), *module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                if isinstance(value, FunctionType | partial):
                    self._follow(value)
        self._run()

    def _run(self) -> None:
        done: dict[type, set[str]] = {}
        while True:
            for kind in list(self.classes):
                names = (vars(kind).keys() & self.names) - _NOT_CALLED - done.setdefault(kind, set())
                done[kind] |= names
                for name in sorted(names):
                    if not repeats_a_base(kind, name):
                        self._bind(Binding(_owner(kind), name), vars(kind)[name], kind.__module__)
            if not self._unread and len(done) == len(self.classes):
                return
            while self._unread:
                self.functions.append(self._unread.pop())
                self._read(self.functions[-1])

    def _read(self, function: FunctionType) -> None:
        home, codes = home_of(function), list(_codes(function.__code__))
        names = loaded = names_in(function)
        self.names |= names
        travels = not can_be_imported(home) or "<" in function.__code__.co_qualname
        if is_users := origin_of(home) == "user":
            self.users_names |= names
            loaded = {op.argval for code in codes for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
        for name in sorted(loaded & function.__globals__.keys()):
            value = function.__globals__[name]
            if can_be_imported(home):
                self._bind(Binding(home, name), value, home, names)
            if is_users and travels:  # by value, with copies of its globals
                self._bind(Binding(function, name, "global"), value, home, names)
            is_registry = hasattr(type(value), "_global_mapping") or (type(value) is dict and not is_users)
            if is_registry and can_be_imported(home):  # transformers' functions for attention, losses and rotation
                for key in self._keys.intersection(value):
                    self._bind(Binding(f"{home}:{name}", key, "item"), value[key], home)
        if is_users and names & {"environ", "getenv"}:
            texts = [each for code in codes for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
            self.variables |= {Binding(None, each, "environment"): None for each in texts}
        for name in function.__code__.co_freevars if is_users else ():
            place = Binding(function, name, "cell")
            if name != "__class__" and (value := place.getter()()) is not MISSING:
                self._bind(place, value, home, names)

    def _bind(self, place: Binding, value: Any, home: str, names: set[str] | None = None) -> None:
        if isinstance(value, ModuleType):
            if names and (value.__name__ in _OF_TORCH or self._is_followed(value.__name__)):
                for name in sorted(names & vars(value).keys()) if can_be_imported(value.__name__) else ():
                    self._bind(Binding(value.__name__, name), vars(value)[name], value.__name__, names - {name})
        elif is_code(value) or (isinstance(value, nn.Module) and origin_of(home) != "user"):  # a wrapped function
            self.code[place] = None
            self._follow(value)
        elif origin_of(home) == "user" and not place.name.startswith("__"):
            self.variables[place] = None

    def _follow(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, type | nn.Module):
            self._add_class(value if isinstance(value, type) else type(value))
        if isinstance(value, FunctionType):  # what a decorator has wrapped
            for cell in value.__closure__ or ():
                if isinstance(inner := cell_contents(cell), FunctionType):
                    self._follow(inner)
        if isinstance(value, FunctionType) and self._is_followed(home_of(value)):
            self._unread.append(value)
        if isinstance(value, _WRAPPERS):
            for name in ("__wrapped__", "__func__", "fget", "func"):
                if inner := getattr(value, name, None):
                    self._follow(inner)

    def _add_class(self, kind: type) -> None:
        self.classes |= dict.fromkeys(each for each in kind.__mro__ if self._is_followed(each.__module__))

    def _is_followed(self, module: str) -> bool:
        """Not NumPy and its like, whose state is no part of the model."""
        if origin_of(module) != "user":
            return module.startswith(_FOLLOWED)
        is_installed = "site-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
        return module.partition(".")[0] in self._packages or not is_installed


def repeats_a_base(kind: type, name: str) -> bool:
    """As after a patch of an inherited method is undone by assigning the original."""
    inherited = next((vars(each)[name] for each in kind.__mro__[1:] if name in vars(each)), MISSING)
    return vars(kind)[name] is inherited and is_code(inherited)


def _owner(kind: type) -> Any:
    is_named = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return f"{kind.__module__}:{kind.__qualname__}" if is_named and can_be_imported(kind.__module__) else kind


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return MISSING


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes(each)


def names_in(function: FunctionType) -> set[str]:
    """The globals and attributes that it reads."""
    return {name for code in _codes(function.__code__) for name in code.co_names}


def home_of(function: FunctionType) -> str:
    """functools.wraps copies a function's __module__, but not its globals."""
    return str(function.__globals__.get("__name__", "__main__"))


def is_code(value: Any) -> bool:
    return (callable(value) and not isinstance(value, nn.Module)) or isinstance(value, classmethod | property)
