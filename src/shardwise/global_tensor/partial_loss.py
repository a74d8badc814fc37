"""Following a local batch's loss from the sums over its rows, so that such losses combine into the whole batch's.

A loss that is a sum of terms, each a sum over rows or such a sum divided by a count, combines exactly. No other does.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.global_tensor.op_call import OpCall
from shardwise.global_tensor.scope import RowCount, is_called_by_script, scope
from shardwise.global_tensor.tensor import from_local, map_tensors, placement_of


class Divisor(NamedTuple):
    """A plain number that a sum was divided by. It may be a constant, or a count that was read from the rows."""

    value: float
    origin: Literal["count", "unknown", "derived", "doubtful"]  # see `_origin`


@dataclass(frozen=True)
class Form:
    """How a term depends on the rows. This is what the replicas exchange."""

    count: float | None = None  # of a mean
    divisors: tuple[Divisor, ...] = ()  # of a sum
    copies: int = 1  # the replicas that have the same term
    is_constant: bool = False  # it does not depend on the rows, like a penalty on weights
    is_scaled: bool = False  # see `LocalBatch`


@dataclass(frozen=True)
class Term:
    value: Tensor
    form: Form
    sizes: frozenset[float] = frozenset()  # the counts of what was summed: its rows, tokens and elements


@dataclass(frozen=True)
class Partial:
    """The placement of a value that was reduced from a local batch's rows. It has no terms if they cannot be told."""

    terms: tuple[Term, ...] | None
    count: float | None = None  # if it may serve as one: its value, without any guard against a division by zero
    is_reduced: bool = False  # False if it may still have rows, on an axis that is not known
    groups = ()

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        return list(shape)


def as_partial(result: Tensor, form: Form, sizes: frozenset[float] = frozenset(), value: Tensor | None = None) -> Any:
    """`value` stands for a result that may be the mean of nothing."""
    is_count = form.count is None and not result.requires_grad and result.numel() == 1
    term = Term(result.clone() if value is None else value, form, sizes)
    return from_local(result, Partial((term,), float(result) if is_count else None, is_reduced=True))


_SIGNED = {"add": operator.add, "sub": operator.sub, "rsub": lambda a, b: b - a, "radd": operator.add}
_LINEAR = {
    *("sum", "mean", "nansum", "neg", "to", "float", "double", "half", "bfloat16", "type", "type_as", "cpu", "cuda"),
    *("clone", "contiguous", "view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem", "stack", "cat", "detach"),
    *("nan_to_num", "as_tensor", "int", "long"),
}
_GUARDS = {"clamp", "clamp_min", "clip", "maximum", "max", "add", "radd"}
DIVISIONS = {"div", "truediv", "true_divide", "divide"}
_READS = {"item", "__float__", "__int__", "__index__", "tolist"}


def on_partials(call: OpCall, partials: Sequence[Tensor]) -> Any:
    placed: list[Partial] = [placement_of(each) for each in partials]
    if call.name in ("view_as", "clone") and not torch.is_grad_enabled():  # as DDP passes on an output
        return from_local(call.run(), placed[0])
    verb = call.verb
    if call.name in _READS and placed[0].count is not None:
        scope.batch.counts.add(placed[0].count)
        scope.batch.was_counted |= not scope.runs_models_code
    is_followed = all(each.terms for each in (placed[:1] if verb in DIVISIONS else placed))
    terms = _terms(verb, call, partials) if is_followed else None  # before a change in place
    result = call.run()
    count = None
    if isinstance(result, Tensor) and result.numel() == 1 and all(each.count is not None for each in placed):
        if verb in _GUARDS and len(placed) == 1:
            is_slight = not placed[0].count or math.isclose(float(result), placed[0].count, rel_tol=1e-3)
            count = placed[0].count if is_slight else None
        elif not result.requires_grad and (verb in _LINEAR or verb in _SIGNED or ("mul" in verb and len(placed) == 1)):
            count = float(result) if any(each.count for each in placed) else 0
    found = Partial(terms, count, any(each.is_reduced for each in placed))
    others = [each for each in (*call.args, *call.kwargs.values()) if placement_of(each) is None]

    def marked(tensor: Tensor) -> Any:
        is_untouched = not call.is_in_place and any(tensor is each for each in others)
        return tensor if is_untouched or tensor.dtype == torch.bool else from_local(tensor, found)

    if call.name == "__setitem__":
        from_local(call.args[0], found)
    return map_tensors(result, marked)


def _terms(verb: str, call: OpCall, partials: Sequence[Tensor]) -> tuple[Term, ...] | None:
    if verb in _LINEAR and (placement_of(call.args[0]) or isinstance(call.args[0], list | tuple)):
        return _linear(call, call.func if not call.is_in_place else getattr(Tensor, verb))
    if len(call.args) != 2 or call.kwargs:
        return None
    first, second = call.args
    if verb in _SIGNED:
        return _linear(call, _SIGNED[verb], adds_numbers=True)
    if verb in ("mul", "rmul") and len(partials) == 1 and first is not second:
        total, factor = (first, second) if placement_of(first) else (second, first)
        return _multiplied(placement_of(total), factor)
    if verb in DIVISIONS and placement_of(first):
        return _divided(placement_of(first).terms, second)
    return None


def _linear(call: OpCall, func: Any, adds_numbers: bool = False) -> tuple[Term, ...]:
    """Each term goes through the function with zeros for all else, and so do the operands that are no totals."""
    operands = call.args if adds_numbers else call.args[0] if isinstance(call.args[0], list | tuple) else call.args[:1]

    def run(at: int, value: Any) -> Any:
        given = [torch.zeros_like(each) if isinstance(each, Tensor) else 0 for each in operands]
        given[at] = value
        if adds_numbers:
            return func(*given)
        return func(given if operands is call.args[0] else given[0], *call.args[1:], **call.kwargs)

    terms = []
    for at, operand in enumerate(operands):
        if placement := placement_of(operand):
            terms += [replace(each, value=run(at, each.value)) for each in placement.terms]
        elif isinstance(operand, Tensor) or operand:
            terms.append(Term(run(at, operand), Form(is_constant=True)))
    return tuple(terms)


def _divided(terms: Sequence[Term], by: Any, is_doubtful: bool = False) -> tuple[Term, ...] | None:
    if placement := placement_of(by):
        if placement.count is None or any(each.form.count is not None or each.form.is_constant for each in terms):
            return None
        safe = by.clone() if placement.count else 1
        return tuple(Term(each.value / safe, Form(placement.count, copies=each.form.copies)) for each in terms)
    is_number = not isinstance(by, Tensor) or (by.numel() == 1 and not by.requires_grad)
    of_chunks = sum(max(each.sizes, default=0) for each in terms)

    def divided(term: Term) -> Term:
        if not is_number or term.form.count is not None or term.form.is_constant:
            return replace(term, value=term.value / by)
        origin = "doubtful" if is_doubtful else _origin(by, term.sizes | {of_chunks})
        number = by.item() if isinstance(by, Tensor) else int.__float__(by) if isinstance(by, int) else by
        divisors = (*term.form.divisors, Divisor(number, origin))
        sizes = term.sizes | {each / number for each in term.sizes if number and each % number == 0 and each > number}
        return Term(term.value / by if number else term.value * 0, replace(term.form, divisors=divisors), sizes)

    return tuple(map(divided, terms))


def _origin(number: Any, sizes: frozenset[float]) -> Literal["count", "unknown", "derived", "doubtful"]:
    """An unknown number is a count if it differs between the local batches, and else a constant.

    A doubtful one is a count if it differs, and else may be either. A derived one may be made from a count.
    """
    batch = scope.batch
    # The model's code reads sizes all the time, and a replica's own loader gives tensors that nobody watches.
    may_count = batch.was_counted or (batch.shape_was_read and isinstance(number, Tensor | RowCount))
    is_watched = batch.is_marked and not scope.runs_models_code
    value = number.item() if isinstance(number, Tensor) else int.__int__(number) if type(number) is RowCount else number
    if value in batch.constants or (is_watched and not may_count):
        return "unknown"
    if any(math.isclose(value, each, rel_tol=1e-4) for each in (*sizes, *batch.counts)):
        return "count"
    if scope.runs_models_code:  # transformers divides a sum only by a count, such as that of the boxes in its labels
        return "unknown" if is_called_by_script() else "count"
    return "derived" if is_watched else "doubtful"


def _multiplied(total: Partial, factor: Any) -> tuple[Term, ...] | None:
    """`mean * len(x)` is a sum, and `total * (1 / len(x))` a mean, but either factor may be a constant too."""
    terms, batch = total.terms or (), scope.batch
    if type(factor) is RowCount:
        return None
    if batch.was_counted and isinstance(factor, int | float):
        counts = {batch.rows, *batch.counts, *(size for each in terms for size in each.sizes)}
        if type(factor) is int and factor != 1 and factor in counts and all(each.form.count for each in terms):
            return None
        if isinstance(factor, float) and any(math.isclose(factor * each, 1) for each in counts):
            return _divided(terms, 1 / factor, is_doubtful=True)
    return tuple(replace(each, value=each.value * factor) for each in terms)
