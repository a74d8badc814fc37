"""Holding fewer activations: checkpointing the layers, and dividing the residual stream by position."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import GlobalTensor, as_local
from shardwise.global_tensor.collectives import local_map
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.tensor import placement_of
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.sharded import ShardedTensor
from shardwise.nn.sharded.placements import redistribute
from shardwise.tensors.module_tree import repeated_layers


def checkpoint_layers(model: nn.Module) -> None:
    for layer in _layers(model, "activation_checkpointing").values():
        layer.forward = _checkpointed(layer.forward)


def split_sequence(model: nn.Module, state: MeshState) -> None:
    if state.mesh.tp == 1 or state.mesh.is_grid:  # a grid divides the stream anyway
        return
    if state.plan is None or state.plan.has_full_width:
        cause = "has regions at full width" if state.plan else "is made of parallel layers"
        raise InvalidArgument(f"{type(model).__name__} {cause}, which sequence_parallel cannot follow. Leave it out.")

    def enter(_layer: nn.Module, args: tuple[Any, ...]) -> Any:
        is_whole = args and type(args[0]) in (Tensor, GlobalTensor) and args[0].is_floating_point() and state.is_running
        held = placement_of(args[0]) if is_whole else None
        if not is_whole or (held and (type(held) is not BatchShard or held.axis)):
            return None
        shards = state.residual_shards(args[0].shape)
        if not shards:
            return None
        return local_map(
            lambda x: ShardedTensor.from_local(redistribute(x, (), shards).clone(), shards, state.rng), args[0]
        ), *args[1:]

    layers = _layers(model, "sequence_parallel")
    rows = state.modules_of_style("row")
    for name, layer in layers.items():
        if own := {row for row in rows if row.startswith(f"{name}.")}:
            state.divided_sums |= own | set(map(state.planned_name, own))
            layer.register_forward_pre_hook(enter)


def _layers(model: nn.Module, option: str) -> dict[str, nn.Module]:
    if layers := {name: model.get_submodule(name) for name in repeated_layers(model)}:
        return layers
    raise InvalidArgument(f"{option} works on a list of layers, and {type(model).__name__} has none. Leave it out.")


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        has_cache = any(hasattr(each, "get_seq_length") for each in leaves)  # a second run would add to it again
        if not torch.is_grad_enabled() or has_cache:
            return forward(*args, **kwargs)
        # From these it learns the device, and notices an input that was changed in place.
        with as_local():
            tensors = [each.detach() for each in leaves if isinstance(each, Tensor)]
        result = checkpoint(lambda *_: forward(*args, **kwargs), *tensors, use_reentrant=False)
        with as_local():
            for each in leaves:
                if isinstance(each, ShardedTensor):
                    each.forget_whole()
        return result

    return run
