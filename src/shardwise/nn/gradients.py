"""Collectives with gradients."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.collectives.lines import Line
from shardwise.collectives.mesh import Mesh
from shardwise.nn.channels import count_holders, take, widen
from shardwise.sharding.regions import Split, extent

Step = Callable[[Tensor], Tensor]
_MARK = "shardwise_corrected"


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Step, backward: Step) -> Tensor:
        context.step = backward
        return forward(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step(gradient), None, None


def paired(x: Tensor, forward: Step = torch.clone, backward: Step = lambda gradient: gradient) -> Tensor:
    """`forward(x)`, with `backward` applied to its gradient."""
    result: Tensor = _Pair.apply(x, forward, backward)  # type: ignore[no-untyped-call]
    return result


def summed(line: Line, x: Tensor) -> Tensor:
    return paired(x, line.sum, line.sum)


def correct_gradient(parameter: Tensor, split: Split | None, mesh: Mesh, cut_by: Collection[Line] = ()) -> None:
    """Gives a parameter of a module that was wired with `summed` the gradient of one process.

    Every rank computes the whole loss, so together they differentiate `tp` times the loss. Each true
    gradient is therefore the sum over the ranks that hold the value, divided by `tp`. That holds
    wherever a region begins, and for any weight that several ranks share. `cut_by` has the sides of a
    grid that divide it further.
    """
    if mesh.tp > 1 and not is_corrected(parameter):
        hook_gradient(parameter, _correction(split, mesh, cut_by))
    vars(parameter)[_MARK] = True


def hook_gradient(parameter: Tensor, change: Step) -> None:
    """Also of a frozen one, which may be unfrozen later."""
    if parameter.is_floating_point() or parameter.is_complex():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_hook(lambda gradient: None if gradient is None else change(gradient))
        parameter.requires_grad_(is_trained)


def is_corrected(parameter: Tensor) -> bool:
    return _MARK in vars(parameter)


def _correction(split: Split | None, mesh: Mesh, cut_by: Collection[Line]) -> Step:
    heads = mesh._heads
    if split is None and not cut_by:
        return lambda gradient: mesh._sum(gradient).div_(mesh.tp)
    if split and split.style == "once" and heads.index:
        return torch.zeros_like
    sides = [mesh._inputs, mesh._weights, mesh._depth, *([] if split else [heads])]
    holders = [line for line in sides if line.size > 1 and line not in cut_by]
    size = extent(split.ranges) if split else 0
    shared = split if split and size and count_holders(split.ranges, size).max() > 1 else None

    def correct(gradient: Tensor) -> Tensor:
        for line in holders:
            gradient = line.sum(gradient)
        if shared:
            own, axis = shared.ranges[heads.index], shared.axis
            gradient = take(heads.sum_in_place(widen(gradient, axis, own, size)), axis, own).contiguous()
        may_be_anothers = split and split.style in ("sliced", "once")  # as a sum's gradient is each term's
        return gradient / mesh.tp if may_be_anothers or not gradient.is_contiguous() else gradient.div_(mesh.tp)

    return correct


def averaged_inputs(mesh: Mesh, inputs: Any) -> Any:
    """The same correction, for what the user passes to the module."""

    def enter(x: Tensor) -> Tensor:
        return paired(x, backward=lambda gradient: mesh._sum(gradient) / mesh.tp) if x.requires_grad else x

    return tree_map_only(Tensor, enter, inputs) if torch.is_grad_enabled() else inputs
