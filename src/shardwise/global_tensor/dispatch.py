"""Where every torch call on a GlobalTensor arrives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.autograd import differentiate
from shardwise.global_tensor.collectives import average_gradient
from shardwise.global_tensor.fallback import MIXING, GatheredView, keep_whole, on_full_tensors, view_of_whole
from shardwise.global_tensor.metrics import refusal
from shardwise.global_tensor.op_call import STRIDES, NoRule, OpCall
from shardwise.global_tensor.parameters import as_global, parameter_shard
from shardwise.global_tensor.partial_loss import Partial, on_partials
from shardwise.global_tensor.placements import BatchShard, WeightShard, is_batch_shard
from shardwise.global_tensor.properties import PROPERTIES, SAME_FOR_A_SHARD, visible_placement
from shardwise.global_tensor.rules import rule_for_rows
from shardwise.global_tensor.rules.weights import rule_for_weights
from shardwise.global_tensor.scaling import note_operands
from shardwise.global_tensor.scope import is_called_by_internals, scope
from shardwise.global_tensor.tensor import GlobalTensor, Unwrapped, from_local, map_tensors, placement_of

OF_MODEL = "shardwise_corrected"  # marks a parameter of the model, with the number of our hooks on its gradient
_ACCESSORS = ("__get__", "__set__", "__delete__")


def dispatch(func: Any, args: Any, kwargs: Any, name: str | None = None) -> Any:
    name = name or func.__name__
    if name in _ACCESSORS:
        name = getattr(func.__self__, "__name__", name)
    elif name in ("backward", "grad") and not is_called_by_internals():
        return differentiate(func, args, kwargs)
    with Unwrapped(args, kwargs) as tensors:
        if name in SAME_FOR_A_SHARD:
            return func(*args, **kwargs)
        call = OpCall(name, func, args, kwargs, tensors[0], tensors[0].__dict__.get("_placement"))
        if name in PROPERTIES and func is not torch.autograd.grad:
            return PROPERTIES[name](call)
        if name in ("backward", "grad"):
            return call.run()
        # The usual case inside the model: rows, and perhaps the shards of its own weights.
        rows = [each for each in tensors if type(each.__dict__.get("_placement")) is BatchShard]
        others = len(rows) < len(tensors) and [
            each for each in tensors if type(visible_placement(each)) not in (BatchShard, type(None))
        ]
        if not others:
            return _on_rows(call, rows) if rows else call.run()
        return _on_any(call, rows, others)


def _on_rows(call: OpCall, rows: list[Tensor], others: Sequence[Tensor] = ()) -> Any:
    call.x, call.placement = rows[0], placement_of(rows[0])
    if call.placement.is_local_batch:
        note_operands(call, of_rows=True)
    rule = rule_for_rows(call.name)
    is_scalar = not call.x.ndim and "loss" not in call.name and call.name not in ("sum", "mean")  # of a lone row
    if rule and not is_scalar and call.kwargs.get("out") is None:
        try:
            result = rule(call if scope.running else _sharing_gradients(call))
        except NoRule:
            pass
        else:
            if call.placement.group and call.placement.own_size < 2:
                result = _with_strides_of_whole(result, call, rows)
            if "_known_whole" in call.x.__dict__:
                keep_whole(result, call, rows)
            return result
    if getattr(call.func, "__module__", None) == "torch.distributed.distributed_c10d" and call.placement.group:
        raise refusal(call.name)
    return on_full_tensors(call, [*rows, *others])


def _with_strides_of_whole(result: Any, call: OpCall, rows: list[Tensor]) -> Any:
    is_new = call.args and not call.is_in_place and all(result is not each for each in rows)
    if not is_new or STRIDES.decides_alike(call.name, call.args[0], rows):
        return result
    with Unwrapped(result) as tensors:
        has_rows = tensors and all(map(is_batch_shard, tensors))
        return STRIDES.follow(result, call.func, call.args, call.kwargs) if has_rows else result


def _on_any(call: OpCall, rows: list[Tensor], others: list[Tensor]) -> Any:
    if parameters := {id(each): as_global(each, call.name) for each in others if parameter_shard(each)}:
        result = _again(call, parameters)
        changed = [each for each in others if id(each) in parameters and parameters[id(each)] is result]
        return changed[0] if changed else result
    weights, viewing, partials = (_placed(others, kind) for kind in (WeightShard, GatheredView, Partial))
    views: list[GatheredView] = [placement_of(each) for each in viewing]
    for view in views:
        view.refresh(call.name)
    in_batch = {id(each): view.in_local_batch for each, view in zip(viewing, views, strict=True) if view.in_local_batch}
    if in_batch and scope.batch.is_micro_batch and not call.is_in_place and call.name != "__setitem__":
        return _again(call, {id(x): from_local(x.view_as(x), in_batch[id(x)]) for x in viewing if id(x) in in_batch})
    if rows and weights:
        wholes = {id(each): view_of_whole(each, call.name) for each in weights}
        return _again(
            call, {key: from_local(x.gathered.whole.view_as(x.gathered.whole), x) for key, x in wholes.items()}
        )
    if rows:
        for each in partials if call.name != "__getitem__" else ():
            scope.batch.is_mixed |= placement_of(each).is_reduced or (call.name in MIXING and each.ndim < 3)
        return _on_rows(call, rows, viewing)
    if weights:
        return _on_weights(call, weights, viewing)
    if partials and call.name != "__reduce_ex__":  # a pickle gets a plain tensor
        note_operands(call, of_rows=False)
        return on_partials(call, partials)
    return on_full_tensors(call, viewing)


def _placed(tensors: list[Tensor], kind: type) -> list[Tensor]:
    return [each for each in tensors if type(placement_of(each)) is kind]


def _on_weights(call: OpCall, shards: list[Tensor], views: list[Tensor]) -> Any:
    call.x, call.placement = shards[0], placement_of(shards[0])
    if call.name.startswith(("_foreach_", "_fused_")) and len(call.args[0]) > 1:
        return _for_each(call)
    if (rule := rule_for_weights(call)) and call.kwargs.get("out") is None:
        try:
            return rule(_sharing_gradients(call))
        except NoRule:
            pass
    if getattr(call.func, "__module__", None) == "torch.distributed.distributed_c10d":
        return call.run()  # between the ranks that hold the same shard
    return on_full_tensors(call, [*shards, *views])


def _for_each(call: OpCall) -> Any:
    count, results = len(call.args[0]), list[Tensor]()
    for at in range(count):
        args = [[each[at]] if isinstance(each, list | tuple) and len(each) == count else each for each in call.args]
        results += _again(OpCall(call.name, call.func, tuple(args), call.kwargs, None, None), {}) or []
    return None if call.is_in_place else tuple(results)


def _again(call: OpCall, changes: dict[int, Any]) -> Any:
    """Dispatches the call anew, with some arguments replaced."""
    args, kwargs = map_tensors((call.args, call.kwargs), lambda each: changes.get(id(each), each))
    tensors: list[Tensor] = []
    map_tensors((args, kwargs), lambda each: tensors.append(each) if placement_of(each) else None)
    if not tensors:
        return call.func(*args, **kwargs)
    with Unwrapped(args, kwargs):
        again = OpCall(call.name, call.func, args, kwargs, tensors[0], placement_of(tensors[0]))
        tensors = list({id(each): each for each in tensors}.values())
        rows = [each for each in tensors if is_batch_shard(each)]
        return _on_any(again, rows, [each for each in tensors if not is_batch_shard(each)])


def _sharing_gradients(call: OpCall) -> OpCall:
    """Outside the model, for tensors of the user's own, such as a learned temperature."""
    if not torch.is_grad_enabled() or scope.is_in_model or not call.placement.groups:
        return call

    def shared(operand: Tensor) -> Tensor:
        is_whole = type(placement_of(operand)) not in (BatchShard, WeightShard)
        if is_whole and operand.requires_grad and OF_MODEL not in vars(operand) and not parameter_shard(operand):
            for group in call.placement.groups:
                operand = average_gradient(group, operand)
        return operand

    args, kwargs = map_tensors((call.args[call.is_in_place :], call.kwargs), shared)
    return OpCall(call.name, call.func, (*call.args[: call.is_in_place], *args), kwargs, call.x, call.placement)


GlobalTensor.dispatch = staticmethod(dispatch)
