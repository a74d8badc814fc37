"""Collectives with gradients.

Every rank computes the whole loss, and every collective has its true adjoint. So n ranks together differentiate n
times the loss, and the gradient of a value that they all hold is the mean of theirs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.global_tensor.tensor import GlobalTensor, from_local, placement_of, to_local

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup

Step = Callable[[Tensor], Any]


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Step, backward: Step) -> Any:
        context.steps = backward, forward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        result = with_backward(gradient, *context.steps) if torch.is_grad_enabled() else context.steps[0](gradient)
        return result, None, None


def local_map(step: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Runs a step on this replica's rows. It must treat each row alone, and leave the rows on their axis."""
    if not isinstance(x, GlobalTensor) or not torch._C._is_torch_function_enabled():
        return step(x)
    result = step(to_local(x))
    return result if result is None else from_local(result, placement_of(x))


def with_backward(x: Tensor, forward: Step = torch.clone, backward: Step = lambda gradient: gradient) -> Tensor:
    """`forward(x)`, with `backward` applied to its gradient."""
    result: Tensor = local_map(lambda own: _Pair.apply(own, forward, backward), x)  # type: ignore[no-untyped-call]
    return result


def all_reduce(group: "AxisGroup", x: Tensor) -> Tensor:
    return with_backward(x, group.all_reduce, partial(_in_backward, group, group.all_reduce))


def average_gradient(group: "AxisGroup", x: Tensor) -> Tensor:
    """For a whole value of the user's that meets a shard: each rank sees only that shard's share of its gradient."""
    return with_backward(x, lambda same: same.view_as(same), lambda gradient: group.all_reduce(gradient) / group.size)


def all_gather(group: "AxisGroup", own: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """Joins the ranks' shards of an axis. Their axes must lie in memory in one order, which the result keeps."""
    order = list(range(own.ndim)) if own.is_contiguous() else sorted(range(own.ndim), key=lambda at: -own.stride()[at])
    options: dict[str, Any] = {"axis": order.index(axis), "sizes": sizes}
    scatter = partial(_in_backward, group, partial(group.reduce_scatter, **options))
    whole = with_backward(own.permute(order).contiguous(), partial(group.all_gather, **options), scatter)
    return whole if order == sorted(order) else whole.permute([order.index(each) for each in range(own.ndim)])


def _in_backward(group: "AxisGroup", step: Step, gradient: Tensor) -> Any:
    group.backward_pass = torch._C._current_graph_task_id()
    return step(gradient)
