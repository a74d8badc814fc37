"""Marking a tensor as a part, and looking past the mark."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo


@contextlib.contextmanager
def as_local() -> Iterator[None]:
    """In it, every part is just the values that this rank holds."""
    with torch._C.DisableTorchFunctionSubclass():
        yield


class Part(Tensor):
    """It looks like the whole tensor to every torch function. To autograd it is the values that this rank holds."""

    unmarked: ClassVar[type[Tensor]] = Tensor
    dispatch: ClassVar[Callable[..., Any]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_uncompiled if torch.compiler.is_compiling() else Part.dispatch)(func, args, kwargs or {})


@_disable_dynamo
def _uncompiled(*call: Any) -> Any:
    return Part.dispatch(*call)


class Unmarked:
    """While it is open, the parts among some values have their former classes. They keep their placements.

    Unlike `as_local`, it leaves other tensor classes at work, such as a grid's, which divides the part further.
    """

    __slots__ = ("_kinds", "parts")

    def __init__(self, *values: Any) -> None:
        self.parts: list[Tensor] = []
        self._kinds: list[type[Part]] = []
        self._visit(values)

    def __enter__(self) -> list[Tensor]:
        return self.parts

    def __exit__(self, *_: object) -> None:
        for part, kind in zip(self.parts, self._kinds, strict=True):
            part.__class__ = kind

    def _visit(self, values: Iterable[Any]) -> None:
        for each in values:
            kind = type(each)
            if kind is Part or issubclass(kind, Part):
                self.parts.append(each)
                self._kinds.append(kind)
                each.__class__ = kind.unmarked
            elif issubclass(kind, (tuple, list)):
                self._visit(each)
            elif kind is dict:
                self._visit(each.values())


def mark(tensor: Any, placement: Any) -> Any:
    """Takes over `tensor`."""
    if type(tensor) is Tensor:
        tensor.__class__ = Part
    elif not isinstance(tensor, Part):
        tensor.__class__ = marked_kind(tensor.__class__)
    tensor.__dict__["_placement"] = placement
    return tensor


@cache
def marked_kind(kind: type[Tensor]) -> type[Part]:
    return type(f"{kind.__name__}Part", (Part, kind), {"unmarked": kind})


def placement(value: Any) -> Any:
    """None for anything whole."""
    return value.__dict__.get("_placement") if isinstance(value, Tensor) else None


def local(tensor: Tensor) -> Tensor:
    """An unmarked view of what this rank holds."""
    with Unmarked(tensor):
        return tensor.view_as(tensor)


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Over the tensors in a torch function's arguments or results."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return getattr(value, "_make", type(value))([mapped(each, change) for each in value])
    if type(value) is dict:
        return {key: mapped(each, change) for key, each in value.items()}
    return value
