"""Differentiating a GlobalTensor, or with respect to one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.global_tensor.fallback import view_of_whole
from shardwise.global_tensor.loss_weights import over_replicas
from shardwise.global_tensor.parameters import local_values
from shardwise.global_tensor.partial_loss import Partial
from shardwise.global_tensor.properties import corrected, is_sharded, visible_placement
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.tensor import GlobalTensor, Unwrapped, from_local, map_tensors, placement_of


def differentiate(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`backward` and `torch.autograd.grad`. Hooks and checkpointed layers run in them, so nothing stays unwrapped."""

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, GlobalTensor):
            return tensor
        placement, batch = placement_of(tensor), scope.batch
        if (
            type(placement) is Partial
            and batch.replicas
            and not batch.is_micro_batch
            and is_shared
            and tensor.numel() == 1
        ):
            batch.is_differentiated = True
            return over_replicas(tensor, batch.replicas)
        with Unwrapped(tensor):
            return view_of_whole(tensor, "backward").gathered.whole if is_sharded(placement) else tensor.view_as(tensor)

    def edge(tensor: Tensor) -> Any:
        if not isinstance(tensor, GlobalTensor):
            return tensor
        with Unwrapped(tensor):
            return torch.autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else tensor.detach()

    outputs, *rest = args
    inputs = rest[0] if func is torch.autograd.grad else kwargs.get("inputs")
    inputs = list(
        inputs.values() if isinstance(inputs, dict) else [inputs] if isinstance(inputs, Tensor) else inputs or ()
    )
    # A gradient that is asked for the rows alone, as for a gradient penalty, stays within the replica.
    is_shared = not inputs or any(isinstance(each, nn.Parameter) for each in inputs)
    options = map_tensors({key: each for key, each in kwargs.items() if key != "inputs"}, whole)
    outputs, edges = map_tensors(outputs, whole), map_tensors(inputs, edge)
    if func is not torch.autograd.grad:
        return func(outputs, **options, inputs=edges or None)
    gradients = []
    for tensor, gradient in zip(inputs, func(outputs, edges, **options), strict=True):
        with Unwrapped(tensor):
            placement = visible_placement(tensor) if isinstance(tensor, Tensor) and gradient is not None else None
            if is_sharded(placement):
                gradient = from_local(corrected(tensor, local_values(gradient), placement), placement)
            gradients.append(gradient)
    return tuple(gradients)
