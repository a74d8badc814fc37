"""Which channels of a region's tensors a slice of its row's input needs.

A NaN gradient on that slice spreads to exactly those, whatever the layout. Unlike a number, it survives
being multiplied by zero.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.autoshard.probe.calls import Call, ProbeMode, Stop
from shardwise.autoshard.probe.stand_in import StandIn, Use
from shardwise.nn.intercept import Intercept, statistics_by
from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.sharding.regions import owner_of
from shardwise.tensors.module_tree import copy_structure, replace_tensors

Axis = tuple[str, int]  # of a tensor; -1 for the input of a norm module
NORM_INPUT = -1


class Unsplittable(Exception):
    """Says why, for the plan."""


class Needs:
    """Names are relative to the scope."""

    def __init__(self, scope: nn.Module, call: Call, row: str) -> None:
        self._leaves: dict[Axis, Tensor] = {}
        self._matrices: set[str] = set()
        self._row_inputs: list[Tensor] = []
        self.channel_axis = -1  # of the row's inputs
        self._masks: dict[range, dict[Axis, Tensor]] = {}
        self._run(replace_tensors(copy_structure(scope), self._with_gradient), call, row)
        if not self._row_inputs:
            raise Unsplittable("no gradient shows which channels belong together")
        self.width = self._row_inputs[0].shape[self.channel_axis]
        self.unit, self.group = self._find_units()
        first, last = self._masks_for(range(self.unit)), self._masks_for(range(self.width - self.unit, self.width))
        self.used = {name for name, _ in first}
        self.axes = [axis for axis in first if not torch.equal(first[axis], last[axis])]  # those that can be split

    def ranges(self, axis: Axis, channels: range) -> Ranges:
        return runs_of(self._masks_for(channels)[axis].nonzero().flatten().tolist())

    def _with_gradient(self, name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, StandIn):
            matrices = tuple(matrix.clone().requires_grad_() for matrix in tensor.factors.matrices)
            self._matrices.add(name)
            self._leaves |= {(name, axis): matrix for axis, matrix in enumerate(matrices)}
            return StandIn.of(replace(tensor.factors, name=name, matrices=matrices))
        if not tensor.is_floating_point() or not tensor.ndim:
            return tensor
        tensor = tensor.clone()
        for axis, size in enumerate(tensor.shape):  # an added vector for each axis gets that axis's gradient
            leaf = self._leaves[name, axis] = torch.zeros(size, 1, requires_grad=True)
            tensor = tensor + leaf.view([size if each == axis else 1 for each in range(tensor.ndim)])
        return tensor

    def _run(self, scope: nn.Module, call: Call, row: str) -> None:
        entered: list[tuple[str, Tensor]] = []

        def enter(name: str, _module: nn.Module, args: tuple[Any, ...]) -> Any:
            if not args or not isinstance(args[0], Tensor) or not args[0].requires_grad:
                return None
            entered.append((name, torch.zeros(args[0].shape[-1], 1, requires_grad=True)))
            return args[0] + entered[-1][1].flatten(), *args[1:]

        def mean(x: Tensor) -> Tensor:
            # Ranks can share a statistic, so it ties no channels together.
            if entered and len(entered[-1][1]) == x.shape[-1]:
                self._leaves.setdefault((entered[-1][0], NORM_INPUT), entered[-1][1])
            return x.detach().mean(-1, keepdim=True)

        def observe(use: Use) -> None:
            if use.name == row and use.operand is not None and use.operand.requires_grad:
                self._row_inputs.append(use.operand)
                self.channel_axis = use.channels

        def stop(*_: Any) -> None:
            raise Stop

        for name, module in scope.named_modules():
            if not any(parameter.ndim > 1 for parameter in module.parameters()):
                module.register_forward_pre_hook(partial(enter, name))
                module.register_forward_hook(lambda *_: entered.clear())
        scope.get_submodule(owner_of(row)).register_forward_hook(stop)
        # A detached value ties channels too.
        with statistics_by(mean), Intercept({Tensor.detach: lambda x: x, functional.batch_norm: _batch_norm}):
            call.run(scope, observe, grad=True)

    def _masks_for(self, channels: range) -> dict[Axis, Tensor]:
        if channels not in self._masks:
            marks = torch.zeros(self.width)
            marks[channels.start : channels.stop] = math.nan
            marks = marks.view(-1, *[1] * (-1 - self.channel_axis))
            seeds = [marks.expand(each.shape) for each in self._row_inputs]
            with _NothingBlocked():  # type: ignore[no-untyped-call]
                gradients = torch.autograd.grad(
                    self._row_inputs, list(self._leaves.values()), seeds, retain_graph=True, allow_unused=True
                )
            found = zip(self._leaves, gradients, strict=True)
            self._masks[channels] = {axis: each.isnan().any(-1) for axis, each in found if each is not None}
        return self._masks[channels]

    def _find_units(self) -> tuple[int, int]:
        """The channels in a head, and in a group of heads. What a channel shares with the first drops past each."""
        first, last = self._masks_for(range(1)), self._masks_for(range(self.width - 1, self.width))

        def shared_with(masks: dict[Axis, Tensor]) -> int:
            return sum(int((first[axis] & masks[axis]).sum()) for axis in first if axis[0] in self._matrices)

        drops: list[int] = []
        least = math.inf
        for step in (each for each in range(1, self.width) if self.width % each == 0):
            if len(drops) > 1 and step % drops[1]:
                continue
            if (shared := shared_with(self._masks_for(range(step, step + 1)))) < least:
                drops.append(step)
                least = shared
            if shared <= shared_with(last):
                return drops[min(1, len(drops) - 1)], step
        # Every head's first channel shares more than the last channel does, so all heads read one KV head.
        return drops[1] if len(drops) > 1 else 1, self.width


def _batch_norm(input: Tensor, mean: Any, variance: Any, weight: Any = None, bias: Any = None, **_: Any) -> Tensor:
    """It needs the same channels as torch's, which has no gradient for its running statistics."""
    vectors = (each.view(-1, *[1] * (input.ndim - 2)) for each in (mean, variance, weight, bias) if each is not None)
    return sum(vectors, input)


class _NothingBlocked(ProbeMode):
    """Lets gradients pass where ReLU or a clamp was flat for these values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **kwargs or {})
        if name in ("threshold_backward", "hardtanh_backward", "hardswish_backward", "hardsigmoid_backward"):
            return result + args[0]
        return result + args[1] + args[2] if name == "where" else result
