"""Showing PEFT the whole model, so that every rank and stage draws the initial values of one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.global_tensor import as_local
from shardwise.nn.mesh_state import MeshState


@contextlib.contextmanager
def whole_stand_ins(state: MeshState) -> Iterator[dict[Tensor, Tensor]]:
    """Parameters that take no memory replace the sharded and the quantized ones, and those of other stages.

    Yields what each stands for. If nothing is raised, that is then frozen or not as its stand-in is.
    """
    made: dict[Tensor, Tensor] = {}
    places: list[tuple[Any, str, Tensor, bool]] = []
    with as_local():
        for path, module in state.model.named_modules():
            for own_name, tensor in [*module._parameters.items(), *vars(module).items()]:
                name, is_held = f"{path}.{own_name}".lstrip("."), own_name in module._parameters
                if not isinstance(tensor, Tensor) or (planned := state.planned(name)) is None:
                    continue
                if type(tensor) is nn.Parameter or not (is_held or name in state.holders):
                    continue
                if tensor not in made:
                    values = torch.ones((), dtype=tensor.dtype, device=tensor.device).expand(planned.shape)
                    made[tensor] = nn.Parameter(values, tensor.requires_grad)
                places.append((module, own_name, tensor, is_held))
    for module, own_name, tensor, _ in places:
        vars(module).pop(own_name, None)
        module._parameters[own_name] = made[tensor]
    try:
        yield {stand_in: tensor for tensor, stand_in in made.items()}
    finally:
        for module, own_name, tensor, is_held in places:
            if is_held:
                module._parameters[own_name] = tensor
            else:
                vars(module)[own_name] = tensor
                del module._parameters[own_name]
    for _, _, tensor, is_held in places:
        if is_held and tensor.requires_grad != made[tensor].requires_grad:
            tensor.requires_grad_(made[tensor].requires_grad)
