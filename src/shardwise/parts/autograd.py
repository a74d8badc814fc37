"""Differentiating a part, or with respect to one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.parts.fallback import view_of_whole
from shardwise.parts.loss_weights import over_replicas
from shardwise.parts.marks import Part, Unmarked, mapped, mark, placement
from shardwise.parts.parameters import held_values
from shardwise.parts.properties import corrected, held_by, is_divided
from shardwise.parts.scope import scope
from shardwise.parts.totals import Total


def differentiate(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`backward` and `torch.autograd.grad`. Hooks and checkpointed layers run in them, so parts stay marked."""

    def whole(tensor: Tensor) -> Tensor:
        held, piece = placement(tensor), scope.piece
        if type(held) is Total and piece.replicas and not piece.is_micro_batch and tensor.numel() == 1:
            return over_replicas(tensor, piece.replicas)
        with Unmarked(tensor):
            return view_of_whole(tensor, "backward").gathered.whole if is_divided(held) else tensor.view_as(tensor)

    def edge(tensor: Tensor) -> Any:
        with Unmarked(tensor):
            return torch.autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else tensor.detach()

    outputs, *rest = args
    inputs = rest[0] if func is torch.autograd.grad else kwargs.get("inputs")
    inputs = list(
        inputs.values() if isinstance(inputs, dict) else [inputs] if isinstance(inputs, Tensor) else inputs or ()
    )
    options = mapped({key: each for key, each in kwargs.items() if key != "inputs"}, _only_parts(whole))
    outputs, edges = mapped(outputs, _only_parts(whole)), mapped(inputs, _only_parts(edge))
    if func is not torch.autograd.grad:
        return func(outputs, **options, inputs=edges or None)
    gradients = []
    for tensor, gradient in zip(inputs, func(outputs, edges, **options), strict=True):
        with Unmarked(tensor):
            held = held_by(tensor) if isinstance(tensor, Tensor) and gradient is not None else None
            gradients.append(
                mark(corrected(tensor, held_values(gradient), held), held) if is_divided(held) else gradient
            )
    return tuple(gradients)


def _only_parts(change: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    return lambda tensor: change(tensor) if isinstance(tensor, Part) else tensor
