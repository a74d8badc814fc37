"""What surrounds each call of a prepared model."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.distributed.axis_group import AxisGroup
from shardwise.distributed.batch_split import count_rows
from shardwise.global_tensor import as_local_batch, batch_shard_in, checksum
from shardwise.global_tensor.loss_weights import over_replicas
from shardwise.global_tensor.scope import LocalBatch, scope
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.sharded import map_nested
from shardwise.tensors.module_tree import takes_cache


def wrap_forward(model: nn.Module, state: MeshState) -> None:
    forward, device_type = model.forward, torch.device(state.device).type
    has_cache = takes_cache(model)

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        if trains and has_cache and len(args) < 2 and kwargs.get("past_key_values") is None:
            kwargs.setdefault("use_cache", False)
        with torch.autocast(device_type, torch.bfloat16) if state.is_autocast else contextlib.nullcontext():
            if trains and state.mesh.dp > 1 and not state.replicas.is_accumulating:
                return _on_replicas(forward, args, kwargs, state.mesh.dp_group)
            return forward(*args, **kwargs)

    model.forward = step


def _on_replicas(forward: Callable[..., Any], args: Any, kwargs: Any, replicas: AxisGroup) -> Any:
    """Unless the batch is divided or the same on all, each replica has loaded its own local batch of it."""
    rows = batch_shard_in((args, kwargs))
    if (rows and rows.group) or len(set(map(tuple, replicas.gather_objects(checksum((args, kwargs)))))) == 1:
        return forward(*args, **kwargs)
    scope.batch = LocalBatch(count_rows((*args, kwargs)), replicas, constants=given_counts(kwargs))
    args, kwargs = as_local_batch((args, kwargs), scope.batch.rows)
    output = forward(*args, **kwargs)
    if (loss := loss_in(output)) is None or not loss.requires_grad:
        return output
    overall = over_replicas(loss, replicas)
    return map_nested(output, lambda each: overall if each is loss else each)


def given_counts(kwargs: Mapping[str, Any]) -> set[float]:
    """transformers' keyword counts the whole batch, whatever a local batch's own count happens to be."""
    return set() if (items := kwargs.get("num_items_in_batch")) is None else {float(items)}


def loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, list | tuple) and not hasattr(output, "loss"):
        output = next(iter(output), None)
    loss = getattr(output, "loss", output)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None
