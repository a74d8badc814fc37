"""Where every torch call on a part arrives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.parts.adjoints import averaged
from shardwise.parts.autograd import differentiate
from shardwise.parts.calls import Call, NoRule
from shardwise.parts.fallback import MIXING, View, keep_whole, on_wholes, view_of_whole
from shardwise.parts.marks import Part, Unmarked, mapped, mark, placement
from shardwise.parts.metrics import refusal
from shardwise.parts.parameters import as_part, split_of
from shardwise.parts.placements import Rows, Slices
from shardwise.parts.properties import PROPERTIES, SAME_FOR_A_PART, held_by
from shardwise.parts.rules import rule_for_rows, rule_for_slices
from shardwise.parts.scope import is_called_by_plumbing, scope
from shardwise.parts.totals import Total, on_totals

OF_MODEL = "shardwise_corrected"  # marks a parameter of the model, with the number of our hooks on its gradient
_ACCESSORS = ("__get__", "__set__", "__delete__")


def dispatch(func: Any, args: Any, kwargs: Any, name: str | None = None) -> Any:
    name = name or func.__name__
    if name in _ACCESSORS:
        name = getattr(func.__self__, "__name__", name)
    elif name in ("backward", "grad") and not is_called_by_plumbing():
        return differentiate(func, args, kwargs)
    with Unmarked(args, kwargs) as parts:
        if name in SAME_FOR_A_PART:
            return func(*args, **kwargs)
        call = Call(name, func, args, kwargs, parts[0], parts[0].__dict__.get("_placement"))
        if name in PROPERTIES and func is not torch.autograd.grad:
            return PROPERTIES[name](call)
        if name in ("backward", "grad"):
            return call.run()
        # The usual case inside the model: rows, and perhaps the slices of its own weights.
        rows = [each for each in parts if type(each.__dict__.get("_placement")) is Rows]
        others = len(rows) < len(parts) and [each for each in parts if type(held_by(each)) not in (Rows, type(None))]
        if not others:
            return _on_rows(call, rows) if rows else call.run()
        return _on_any(call, rows, others)


def _on_rows(call: Call, rows: list[Tensor], others: Sequence[Tensor] = ()) -> Any:
    call.x, call.held = rows[0], placement(rows[0])
    rule = rule_for_rows(call.name)
    is_scalar = not call.x.ndim and "loss" not in call.name and call.name not in ("sum", "mean")  # of a lone row
    if rule and not is_scalar and call.kwargs.get("out") is None:
        try:
            result = rule(call if scope.running else _sharing_gradients(call))
        except NoRule:
            pass
        else:
            if "_known_whole" in call.x.__dict__:
                keep_whole(result, call, rows)
            return result
    if getattr(call.func, "__module__", None) == "torch.distributed.distributed_c10d" and call.held.line:
        raise refusal(call.name)
    return on_wholes(call, [*rows, *others])


def _on_any(call: Call, rows: list[Tensor], others: list[Tensor]) -> Any:
    if parameters := {id(each): as_part(each, call.name) for each in others if split_of(each)}:
        result = _again(call, parameters)
        changed = [each for each in others if id(each) in parameters and parameters[id(each)] is result]
        return changed[0] if changed else result
    by_kind = {kind: [each for each in others if type(placement(each)) is kind] for kind in (Slices, View, Total)}
    views: list[View] = [placement(each) for each in by_kind[View]]
    for view in views:
        view.refresh(call.name)
    pieces = {id(each): view.as_piece for each, view in zip(by_kind[View], views, strict=True) if view.as_piece}
    if pieces and scope.piece.is_micro_batch and not call.is_in_place and call.name != "__setitem__":
        return _again(
            call, {id(each): mark(each.view_as(each), pieces[id(each)]) for each in others if id(each) in pieces}
        )
    if rows and by_kind[Slices]:
        wholes = {id(each): view_of_whole(each, call.name) for each in by_kind[Slices]}
        return _again(
            call, {key: mark(each.gathered.whole.view_as(each.gathered.whole), each) for key, each in wholes.items()}
        )
    if rows:
        for each in by_kind[Total] if call.name != "__getitem__" else ():
            scope.piece.is_mixed |= placement(each).is_reduced or (call.name in MIXING and each.ndim < 3)
        return _on_rows(call, rows, by_kind[View])
    if by_kind[Slices]:
        return _on_slices(call, by_kind[Slices], by_kind[View])
    if by_kind[Total]:
        return on_totals(call, by_kind[Total])
    return on_wholes(call, by_kind[View])


def _on_slices(call: Call, slices: list[Tensor], views: list[Tensor]) -> Any:
    call.x, call.held = slices[0], placement(slices[0])
    if call.name.startswith(("_foreach_", "_fused_")) and len(call.args[0]) > 1:
        return _for_each(call)
    if (rule := rule_for_slices(call)) and call.kwargs.get("out") is None:
        try:
            return rule(_sharing_gradients(call))
        except NoRule:
            pass
    if getattr(call.func, "__module__", None) == "torch.distributed.distributed_c10d":
        return call.run()  # between the ranks that hold the same slice
    return on_wholes(call, [*slices, *views])


def _for_each(call: Call) -> Any:
    count, results = len(call.args[0]), list[Tensor]()
    for at in range(count):
        args = [[each[at]] if isinstance(each, list | tuple) and len(each) == count else each for each in call.args]
        results += _again(Call(call.name, call.func, tuple(args), call.kwargs, None, None), {}) or []
    return None if call.is_in_place else tuple(results)


def _again(call: Call, changes: dict[int, Any]) -> Any:
    """Dispatches the call anew, with some arguments replaced."""
    args, kwargs = mapped((call.args, call.kwargs), lambda each: changes.get(id(each), each))
    parts: list[Tensor] = []
    mapped((args, kwargs), lambda each: parts.append(each) if placement(each) else None)
    if not parts:
        return call.func(*args, **kwargs)
    with Unmarked(args, kwargs):
        again = Call(call.name, call.func, args, kwargs, parts[0], placement(parts[0]))
        parts = list({id(each): each for each in parts}.values())
        rows = [each for each in parts if type(placement(each)) is Rows]
        return _on_any(again, rows, [each for each in parts if type(placement(each)) is not Rows])


def _sharing_gradients(call: Call) -> Call:
    """Outside the model, for tensors of the user's own, such as a learned temperature."""
    if not torch.is_grad_enabled() or scope.is_in_model or not call.held.lines:
        return call

    def shared(operand: Tensor) -> Tensor:
        is_whole = type(placement(operand)) not in (Rows, Slices)
        if is_whole and operand.requires_grad and OF_MODEL not in vars(operand) and not split_of(operand):
            for line in call.held.lines:
                operand = averaged(line, operand)
        return operand

    args, kwargs = mapped((call.args[call.is_in_place :], call.kwargs), shared)
    return Call(call.name, call.func, (*call.args[: call.is_in_place], *args), kwargs, call.x, call.held)


Part.dispatch = staticmethod(dispatch)
