"""What surrounds each call of a prepared model."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardwise.distributed.batch_split import count_rows
from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local_batch, batch_shard_in, checksum
from shardwise.global_tensor.checks import check_same_op
from shardwise.global_tensor.loss_weights import over_replicas
from shardwise.global_tensor.scope import LocalBatch, scope
from shardwise.nn.mesh_hooks import entry_names
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.sharded import map_nested
from shardwise.tensors.module_tree import takes_cache


def wrap_forward(model: nn.Module, state: MeshState) -> None:
    forward, device_type = model.forward, torch.device(state.device).type
    has_cache = takes_cache(model)
    if state.mesh.dp > 1:
        batches = _OwnBatches(state)
        for module in model.modules():
            for name in entry_names(module) - ({"forward"} if module is model else set()):
                if name == "forward" or not _is_pefts(module, name):
                    setattr(module, name, batches.watched(module, getattr(module, name)))
        forward = batches.watched(model, forward, gives_loss=True)

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and has_cache and len(args) < 2 and kwargs.get("past_key_values") is None:
            kwargs.setdefault("use_cache", False)
        with torch.autocast(device_type, torch.bfloat16) if state.is_autocast else contextlib.nullcontext():
            return forward(*args, **kwargs)

    model.forward = step


class _OwnBatches:
    """Unless a batch is divided or the same on all, each replica has loaded its own local batch of it.

    The user may give it to any method of any module. The outermost call marks its rows.
    """

    def __init__(self, state: MeshState) -> None:
        self._state, self._replicas = state, state.mesh.dp_group
        self._is_open = self._is_open_without_gradients = self._was_same = False

    def watched(self, module: nn.Module, method: Callable[..., Any], gives_loss: bool = False) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            is_inside = self._is_open and (self._was_same or not gives_loss)
            if is_inside or self._state.replicas.is_accumulating:
                return method(*args, **kwargs)
            if not torch.is_grad_enabled():
                is_outermost = not (torch.compiler.is_compiling() or self._is_open or self._is_open_without_gradients)
                return self._call_without_gradients(method, args, kwargs) if is_outermost else method(*args, **kwargs)
            if torch.compiler.is_compiling():
                return torch.compiler.disable(run)(*args, **kwargs)
            return self._call(module, method, gives_loss, args, kwargs)

        return run

    def _call(self, module: nn.Module, method: Callable[..., Any], gives_loss: bool, args: Any, kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor) and each.ndim]
        is_repeated = torch._C._current_graph_task_id() != -1  # checkpointed layers run again in backward
        if is_repeated or not tensors or not any(each.requires_grad for each in nn.Module.parameters(module)):
            return method(*args, **kwargs)
        rows, former = batch_shard_in(tensors), scope.batch
        is_own = not rows.group and gives_loss if rows else self._differ(tensors, gives_loss)
        # A submodule may take time before rows, and what it gets from a common batch may differ only by dropout.
        is_guessed = not gives_loss and any(
            each.ndim - each.is_floating_point() > 1 or (self._was_same and each.grad_fn) for each in tensors
        )
        self._was_same = not rows and not is_own
        if self._was_same and not gives_loss and self._texts_or_numbers_differ(leaves):
            return method(*args, **kwargs)  # those may be the rows, so the calls that it makes must tell
        if is_own:
            scope.batch = LocalBatch(count_rows((*args, kwargs)), self._replicas, constants=given_counts(kwargs))
            scope.batch.is_guessed = is_guessed
            args, kwargs = as_local_batch((args, kwargs), scope.batch.rows)
        batch, was_open, self._is_open = scope.batch, self._is_open, True
        batch.open_calls += 1
        try:
            output = method(*args, **kwargs)
        finally:
            self._is_open = was_open
            batch.open_calls -= 1
        if is_own and gives_loss and (loss := loss_in(output)) is not None and loss.requires_grad:
            overall = over_replicas(loss, self._replicas)
            output = map_nested(output, lambda each: overall if each is loss else each)
        if not former.is_differentiated:  # one loss may be made from several calls
            batch.is_mixed |= former.is_mixed
            batch.is_scaled |= former.is_scaled
            batch.is_guessed |= former.is_guessed
        return output

    def _call_without_gradients(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Reentrant checkpointing drops the marks of the rows, so its loss would be averaged as in DDP."""
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.ndim]
        if _is_in_function() and tensors and (batch_shard_in(tensors) or self._differ(tensors, is_model=False)):
            raise InvalidArgument(
                "With dp above 1, a replica's part of a batch cannot enter the model inside reentrant checkpointing. "
                "Pass use_reentrant=False."
            )
        self._is_open_without_gradients = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_open_without_gradients = False

    def _differ(self, tensors: list[Tensor], is_model: bool) -> bool:
        if not is_model:
            check_same_op([self._replicas], "a call of a submodule or a method, with gradients")
        return len(set(map(tuple, self._replicas.gather_objects(checksum(tensors))))) > 1

    def _texts_or_numbers_differ(self, leaves: list[Any]) -> bool:
        given = repr([each for each in leaves if isinstance(each, str | int | float)])
        return len(set(self._replicas.gather_objects(zlib.crc32(given.encode())))) > 1


def _is_pefts(module: nn.Module, method: str) -> bool:
    """The tensors that those take are weights, as in saving and merging. Rows reach the model through a forward."""
    return str(getattr(getattr(type(module), method, None), "__module__", "")).startswith("peft.")


def _is_in_function() -> bool:
    """In the forward of an `autograd.Function`, which unlike `no_grad` also turns off forward-mode gradients."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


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
