"""Recording the operations that a module's code applies to one rank's channels or weights."""

import sys
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.global_tensor.parameters import parameter_shard
from shardwise.global_tensor.torch_ops import METADATA, name_of

T = TypeVar("T")
Origin = Literal["torch", "shardwise", "library", "user"]

ON_WHOLE = "whole"  # the name of any operation on whole values
Site = tuple[str, str, int]  # module, function and line; code that travels by value loses its file
NO_SITE: Site = ("", "", 0)
ON_LAST_AXIS = "last axis"  # among the arguments of an index
_LIBRARIES = ("transformers", "peft", "accelerate", "kernels", "fla", "causal_conv1d", "mamba_ssm")
FACTS = METADATA | {
    *("requires_grad", "grad_fn", "is_contiguous", "_version", "__hash__", "retains_grad", "new_full", "new_tensor")
}
_CASTS = {"to", "type_as"}  # a second tensor gives only its dtype
_TAKE_SIZES = {"view", "reshape", "expand", "repeat", "pad", "unflatten", "as_strided"}


class Operation(NamedTuple):
    """One torch call on split values. It is the same for like layers and, as far as can be, for other shapes."""

    region: str  # with * for a layer's number
    name: str
    arguments: tuple[Any, ...]  # which are split, and the settings among the others
    site: Site
    by_user: bool


class Watch(TorchFunctionMode):
    """Marks whatever is computed from a split weight, up to the sum over the ranks."""

    def __init__(self, known: set[Operation], patterns: dict[str, str]) -> None:
        super().__init__()
        self.new: dict[Operation, str] = {}  # those that are not known, each with the region that it was seen in
        self.reads_values = False  # whether the user's code has turned a tensor into a Python value
        self.ran_users_code = False
        self.resized: str | None = None  # a region whose head count or width the running module has for one rank
        self._known, self._patterns = known, patterns
        self._marks: dict[int, tuple[weakref.ref[Tensor], str]] = {}

    def mark(self, value: Any, region: str) -> None:
        if isinstance(value, Tensor):
            self._marks[id(value)] = weakref.ref(value), region
        elif isinstance(value, tuple | list):
            for each in value:
                self.mark(each, region)

    def mark_all(self, tensors: Iterable[tuple[Any, str]]) -> None:
        self._marks.update({id(each): (weakref.ref(each), region) for each, region in tensors if each is not None})

    def marked(self) -> list[Tensor]:
        """Those that something still holds."""
        return [tensor for held, _ in self._marks.values() if (tensor := held()) is not None]

    def unmark(self, value: object) -> None:
        self._marks.pop(id(value), None)

    def region_of(self, value: Any) -> str | None:
        if (mark := self._marks.get(id(value))) and mark[0]() is value:
            return mark[1]
        if type(value) in (tuple, list):
            for each in value:
                if isinstance(each, Tensor) and (region := self.region_of(each)):
                    return region
        return None

    def record(self, region: str, name: str, arguments: tuple[Any, ...], site: Site, by_user: bool) -> None:
        if (operation := Operation(self._patterns[region], name, arguments, site, by_user)) not in self._known:
            self.new.setdefault(operation, region)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if (name := name_of(func)) in FACTS or torch.compiler.is_compiling():
            return result
        if name in READS_VALUES:
            self.reads_values |= _caller()[1] == "user"
        operands = args[:1] if name in _CASTS else (*args, *kwargs.values()) if kwargs else args
        for each in operands:
            if (region := self.region_of(each)) and not _passes_for_whole(each):
                self._follow(region, name, operands, result)
                return result
        if self.resized and (caller := _caller())[1] == "user":
            self.record(self.resized, ON_WHOLE, (), caller[0], True)
        return result

    def _follow(self, region: str, name: str, operands: tuple[Any, ...], result: Any) -> None:
        site, origin = _caller()
        self.ran_users_code |= origin == "user"
        if origin != "shardwise":
            self.record(region, name, self._describe(name, operands), site, origin == "user")
        if name == "__setitem__" or (name.endswith("_") and result is operands[0]):
            with torch._C.DisableTorchFunction():
                self.mark((operands[0], operands[0]._base), region)  # a write also reaches a view's base
        else:
            self.mark(result, region)

    def _describe(self, name: str, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        if name in _TAKE_SIZES or name in _CASTS:
            return ()
        with torch._C.DisableTorchFunction():
            if name in ("__getitem__", "__setitem__"):
                return _describe_index(operands[1], operands[0].ndim)
            return tuple(
                (each.ndim if self.region_of(each) else None) if isinstance(each, Tensor) else _setting(each)
                for each in operands
            )


READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy", "equal"}
WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def as_whole(value: T) -> T:
    """For the result of a sum over the ranks."""
    if not torch.compiler.is_compiling() and (watch := WATCH.get()):
        watch.unmark(value)
    return value


def as_part_of(value: T, source: Tensor) -> T:
    """For what a kernel of ours has computed from `source`."""
    if (watch := WATCH.get()) and (region := watch.region_of(source)):
        watch.mark(value, region)
    return value


@cache
def origin_of(module: str) -> Origin:
    """Whose code a Python module is. A library's has been tried on split models far beyond one probe."""
    package = module.partition(".")[0]
    if package in ("torch", "einops", "typing_extensions") or package in sys.stdlib_module_names:
        return "torch"
    if package == "shardwise":
        return "shardwise"
    return "library" if package in _LIBRARIES or "flash_attn" in package else "user"


def _caller() -> tuple[Site, Origin]:
    """The line of the model that makes the present call, through torch's layers and other modes."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__" and frame.f_back:
        frame = frame.f_back
    while frame.f_back:
        frame = frame.f_back
        code, origin = frame.f_code, origin_of(module := frame.f_globals.get("__name__", ""))
        if code.co_name == "_watched" and origin == "shardwise":  # the user has put torch's layers in a Sequential
            break
        if origin != "torch" and code.co_name != "__torch_function__":
            return (module, code.co_qualname, frame.f_lineno), origin
    return NO_SITE, "user"


def _passes_for_whole(value: Any) -> bool:
    """On a mesh, some code sees a split weight as a tensor whose operations give the whole's result."""
    split = parameter_shard(value) if isinstance(value, nn.Parameter) else None
    return split is not None and not split.shows_shard()


def _setting(value: Any) -> Any:
    if isinstance(value, int | str):
        return str(value)
    return str(value) if type(value) in (tuple, list) and all(type(each) is int for each in value) else ""


def _describe_index(index: Any, ndim: int) -> tuple[Any, ...]:
    """Bounds count only on the last axis, which has the channels. On the others they follow the input's length."""
    parts = index if type(index) is tuple else (index,)
    kinds = tuple([":" if type(each) is slice and each == slice(None) else type(each).__name__ for each in parts])
    is_on_last = "ellipsis" in kinds or len(parts) - kinds.count("NoneType") == ndim
    if not parts or not is_on_last or kinds[-1] in (":", "NoneType", "ellipsis"):
        return kinds
    bounds = (last.start, last.stop, last.step) if type(last := parts[-1]) is slice else (last,)
    return *kinds, ON_LAST_AXIS, *map(_setting, bounds)


def users_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose class is no library's."""
    return [each for each in model.modules() if origin_of(type(each).__module__) == "user"]
