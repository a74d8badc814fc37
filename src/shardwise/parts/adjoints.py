"""Collectives with gradients.

Every rank computes the whole loss, and every collective has its true adjoint. So n ranks together differentiate n
times the loss, and the gradient of a value that they all hold is the mean of theirs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.parts.marks import Part, local, mark, placement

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
        return paired(gradient, *context.steps) if torch.is_grad_enabled() else context.steps[0](gradient), None, None


def keeping_mark(step: Callable[[Tensor], Any], x: Tensor) -> Any:
    """For a step that treats each row alone, and leaves the rows on their axis. It sees only this replica's."""
    if not isinstance(x, Part) or not torch._C._is_torch_function_enabled():
        return step(x)
    result = step(local(x))
    return result if result is None else mark(result, placement(x))


def paired(x: Tensor, forward: Step = torch.clone, backward: Step = lambda gradient: gradient) -> Tensor:
    """`forward(x)`, with `backward` applied to its gradient."""
    result: Tensor = keeping_mark(lambda own: _Pair.apply(own, forward, backward), x)  # type: ignore[no-untyped-call]
    return result


def summed(line: "AxisGroup", x: Tensor) -> Tensor:
    return paired(x, line.all_reduce, partial(_in_backward, line, line.all_reduce))


def averaged(line: "AxisGroup", x: Tensor) -> Tensor:
    """For a whole value of the user's that meets a part: each rank sees only that part's share of its gradient."""
    return paired(x, lambda same: same.view_as(same), lambda gradient: line.all_reduce(gradient) / line.size)


def joined(line: "AxisGroup", own: Tensor, axis: int, sizes: Sequence[int], is_alike: bool = False) -> Tensor:
    """The ranks' parts of an axis. The axes lie in memory in the order of the part's, as a later `view` may need.

    Unless the parts are known to be alike, the largest gives the order: a part of one row has no strides to speak of.
    """
    order = list(range(own.ndim)) if own.is_contiguous() else sorted(range(own.ndim), key=lambda at: -own.stride()[at])
    if own.ndim > 1 and not is_alike:
        order = line.gather_objects(order)[sizes.index(max(sizes))]
    options: dict[str, Any] = {"axis": order.index(axis), "sizes": sizes}
    scatter = partial(_in_backward, line, partial(line.reduce_scatter, **options))
    whole = paired(own.permute(order).contiguous(), partial(line.all_gather, **options), scatter)
    return whole if order == sorted(order) else whole.permute([order.index(each) for each in range(own.ndim)])


def _in_backward(line: "AxisGroup", step: Step, gradient: Tensor) -> Any:
    line.backward_pass = torch._C._current_graph_task_id()
    return step(gradient)
