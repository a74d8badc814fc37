"""Replaying a recorded step without the model's Python, as a GPU replays a graph.

torch's small operations on float32 become native ones. Any other is called again, on the same memory.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise import native
from shardwise.backends.cpu.recording import Entry, View
from shardwise.backends.cpu.weight_layout import PANEL

_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_ACTIVATIONS = {"silu": "silu", "relu": "relu", "sigmoid": "sigmoid", "gelu": "gelu", "gelu tanh": "gelu_tanh"}


class _Memory(defaultdict[torch.dtype, Tensor]):
    def __missing__(self, dtype: torch.dtype) -> Tensor:
        return self.setdefault(dtype, self[torch.uint8].view(dtype))


class Replay:
    def __init__(self, program: Any, entries: Sequence[Entry], results: Sequence[Any], memory: Tensor) -> None:
        self._native, self._program, self._memory = native.module(), program, _Memory(None, {torch.uint8: memory})
        self._borrowed: list[object] = [entries]  # the program points into the tensors among them
        self._steps: list[Callable[[], None]] = []
        self.results: list[Tensor] = self._tensors(results)
        has_native = False
        for function, recorded, options, recorded_results in entries:
            args, out = self._tensors(recorded), self._tensors(recorded_results)
            kwargs = {name: self._tensors(each) for name, each in options.items()}
            if out is None:
                function(*args)
            if out is None or self._lower(function.overloadpacket.__name__.rstrip("_"), args, kwargs, out):
                has_native = True
                continue
            if has_native:
                self._steps.append(partial(program.play, program.take()))
            has_native = False
            self._steps.append(partial(_call, function, args, kwargs, [] if function._schema.is_mutable else out))
        self._steps.append(partial(program.play, program.take()))

    def __call__(self) -> list[Tensor]:
        for step in self._steps:
            step()
        return self.results

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, View):
            return value.within(self._memory)
        return [self._tensors(each) for each in value] if isinstance(value, list | tuple) else value

    def _lower(self, name: str, args: list[Any], kwargs: dict[str, Any], out: Any) -> bool:
        """Whether it has a native form, which is then added to the program."""
        operands = args[0] if name == "cat" else [each for each in args if isinstance(each, Tensor)]
        if not operands or not all(map(_is_float32, [out, *operands])):
            return False
        x = args[0]
        match name, args[1:]:
            case ("add" | "sub" | "mul" | "div", [other]) if not kwargs:
                self._elementwise(_BINARY[name], x, other, out)
            case ("neg", []):
                self._elementwise("multiply", x, -1, out)
            case ("pow", [int() | float() as exponent]) if exponent == 2:
                self._elementwise("multiply", x, x, out)
            case ("rsqrt", []):
                self._elementwise("inverse_root", x, x, out)
            case ("clone" | "_to_copy", []):
                self._elementwise("copy", x, x, out)
            case ("copy", [source, *_]):
                self._elementwise("copy", source, source, out)
            case ("cat", [] | [int()]) if all(each.ndim == out.ndim for each in x):
                axis = args[1] if args[1:] else 0
                for part, place in zip(x, out.split([each.shape[axis] for each in x], axis), strict=True):
                    self._elementwise("copy", part, part, place)
            case ("mean", [[axis], *_]) if x.is_contiguous() and x.ndim and axis % x.ndim == x.ndim - 1:
                self._program.mean(x.data_ptr(), out.numel(), x.shape[-1], out.data_ptr())
            case (_, []) if (
                key := f"{name} {kwargs.get('approximate', 'none')}".removesuffix(" none")
            ) in _ACTIVATIONS:
                return self._activate(_ACTIVATIONS[key], x, out)
            case _:
                return False
        return True

    def _elementwise(self, arithmetic: str, a: Any, b: Any, out: Tensor) -> None:
        tensors = [
            each if isinstance(each, Tensor) else torch.tensor(each, dtype=torch.float32) for each in (a, b, out)
        ]
        self._borrowed.append(tensors)
        axes = [axis for axis, size in enumerate(out.shape) if size != 1]
        layouts = [(each.data_ptr(), each.expand(out.shape).stride()) for each in tensors]
        operands = [self._native.Strided(at, [strides[axis] for axis in axes] or [0]) for at, strides in layouts]
        self._program.elementwise(self._native.Arithmetic[arithmetic], [out.shape[i] for i in axes] or [1], *operands)

    def _activate(self, function: str, x: Tensor, out: Tensor) -> bool:
        if not out.is_contiguous() or out.numel() % PANEL:
            return False
        if x.data_ptr() != out.data_ptr():
            self._elementwise("copy", x, x, out)
        rows = self._native.Rows.at(out.data_ptr(), out.numel() // PANEL, PANEL)
        self._program.activate(rows, self._native.Activation(self._native.Function[function], []))
        return True


def _is_float32(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.dtype is torch.float32


def _call(function: Any, args: Any, kwargs: Any, out: Tensor | list[Any]) -> None:
    results = function(*args, **kwargs)
    for target, result in (
        [(out, results)] if isinstance(out, Tensor) else zip(out, results if out else (), strict=True)
    ):
        if isinstance(target, Tensor):
            target.copy_(result)
