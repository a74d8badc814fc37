"""The class, making one from a local tensor, and getting the local tensor back."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo


@contextlib.contextmanager
def as_local() -> Iterator[None]:
    """In it, a GlobalTensor or a ShardedTensor is just the values that this rank holds."""
    with torch._C.DisableTorchFunctionSubclass():
        yield


class GlobalTensor(Tensor):
    """It looks like the whole tensor to every torch function. To autograd it is the values that this rank holds."""

    local_class: ClassVar[type[Tensor]] = Tensor
    dispatch: ClassVar[Callable[..., Any]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_uncompiled if torch.compiler.is_compiling() else GlobalTensor.dispatch)(func, args, kwargs or {})


@_disable_dynamo
def _uncompiled(*call: Any) -> Any:
    return GlobalTensor.dispatch(*call)


class Unwrapped:
    """While it is open, the GlobalTensors among some values have their former classes, and keep their placements.

    Unlike `as_local`, it leaves other tensor classes at work, such as ShardedTensor, which shards the values further.
    """

    __slots__ = ("_kinds", "tensors")

    def __init__(self, *values: Any) -> None:
        self.tensors: list[Tensor] = []
        self._kinds: list[type[GlobalTensor]] = []
        self._visit(values)

    def __enter__(self) -> list[Tensor]:
        return self.tensors

    def __exit__(self, *_: object) -> None:
        for part, kind in zip(self.tensors, self._kinds, strict=True):
            part.__class__ = kind

    def _visit(self, values: Iterable[Any]) -> None:
        for each in values:
            kind = type(each)
            if kind is GlobalTensor or issubclass(kind, GlobalTensor):
                self.tensors.append(each)
                self._kinds.append(kind)
                each.__class__ = kind.local_class
            elif issubclass(kind, (tuple, list)):
                self._visit(each)
            elif kind is dict:
                self._visit(each.values())


def from_local(tensor: Any, placement: Any) -> Any:
    """Takes over `tensor`."""
    if type(tensor) is Tensor:
        tensor.__class__ = GlobalTensor
    elif not isinstance(tensor, GlobalTensor):
        tensor.__class__ = global_class(tensor.__class__)
    tensor.__dict__["_placement"] = placement
    return tensor


@cache
def global_class(kind: type[Tensor]) -> type[GlobalTensor]:
    return type(f"{kind.__name__}Part", (GlobalTensor, kind), {"local_class": kind})


def placement_of(value: Any) -> Any:
    """None for anything whole."""
    return value.__dict__.get("_placement") if isinstance(value, Tensor) else None


def to_local(tensor: Tensor) -> Tensor:
    """A plain view of what this rank holds."""
    with Unwrapped(tensor):
        return tensor.view_as(tensor)


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Over the tensors in a torch function's arguments or results."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return getattr(value, "_make", type(value))([map_tensors(each, change) for each in value])
    if type(value) is dict:
        return {key: map_tensors(each, change) for key, each in value.items()}
    return value
