"""Collectives with gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.collectives.mesh import Mesh
from shardwise.nn.channels import count_holders, take, widen
from shardwise.sharding.plan import Plan
from shardwise.sharding.regions import Split

Step = Callable[[Tensor], Tensor]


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


def summed(mesh: Mesh, x: Tensor) -> Tensor:
    return paired(x, mesh._sum, mesh._sum)


def correct_gradients(model: nn.Module, plan: Plan, mesh: Mesh) -> None:
    """Gives a module that was wired with `summed` the gradients of one process.

    Every rank computes the whole loss, so together they differentiate `tp` times the loss. Each true
    gradient is therefore the sum over the ranks that hold the value, divided by `tp`. That holds
    wherever a region begins, and for any weight that several ranks share.
    """

    def average(gradient: Tensor) -> Tensor:
        return mesh._sum(gradient) / mesh.tp

    def average_shared(split: Split, size: int, gradient: Tensor) -> Tensor:
        own = split.ranges[mesh.rank]
        return take(average(widen(gradient, split.axis, own, size)), split.axis, own).contiguous()

    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        split = plan._splits.get(name)
        size = plan._weights[name].shape[split.axis] if split and split.ranges else 0
        is_trained = parameter.requires_grad
        parameter.requires_grad_()  # a frozen one may be unfrozen later
        if split is None:
            parameter.register_hook(average)
        elif split.style == "once" and mesh.rank:
            parameter.register_hook(torch.zeros_like)
        elif size and count_holders(split.ranges, size).max() > 1:
            parameter.register_hook(partial(average_shared, split, size))
        else:
            parameter.register_hook(lambda gradient: gradient / mesh.tp)
        parameter.requires_grad_(is_trained)


def averaged_inputs(mesh: Mesh, inputs: Any) -> Any:
    """The same correction, for what the user passes to the module."""

    def enter(x: Tensor) -> Tensor:
        return paired(x, backward=lambda gradient: mesh._sum(gradient) / mesh.tp) if x.requires_grad else x

    return tree_map_only(Tensor, enter, inputs) if torch.is_grad_enabled() else inputs
