"""Rules for operations on single values."""

import contextlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.parts.calls import Call, NoRule, Rule, own_rows, whole_shape
from shardwise.parts.marks import mark, placement
from shardwise.parts.placements import Rows
from shardwise.parts.randomness import apart
from shardwise.parts.scope import RowCount, scope

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_UNTAGGED = {
    *(form.format(name) for name in _OPERATORS for form in ("__{}__", "__r{}__", "__i{}__")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")),
    *("gelu", "softplus", "softsign", "log_sigmoid", "logsigmoid", "relu6", "hardswish", "hardtanh", "elu"),
    *("leaky_relu", "selu", "celu", "mish", "tanhshrink", "threshold", "_threshold", "masked_fill", "isclose"),
    *("floor_divide", "isfinite", "isneginf", "isposinf", "multiply", "divide", "subtract", "negative", "absolute"),
    *("copy", "fill", "zero", "real", "imag", "polar", "complex", "special_expit", "greater", "less", "not_equal"),
}
CASTS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "byte", "char", "bool"),
    *(
        "cpu",
        "cuda",
        "pin_memory",
        "clone",
        "contiguous",
        "detach",
        "detach_",
        "as_tensor",
        "asarray",
        "tensor",
        "resolve_conj",
    ),
    *("zeros_like", "ones_like", "empty_like", "full_like"),
}
_NOT_ALWAYS = {
    "max",
    "min",
    "rrelu",
    "clone",
    "equal",
    "frexp",
}  # torch tags them, but they do not always give one tensor of that shape
DRAWS = {"rand_like", "randn_like", "randint_like"}


@cache
def is_pointwise(name: str) -> bool:
    if name in _UNTAGGED or name.removesuffix("_") in _UNTAGGED:
        return True
    packet = None if name.startswith("__") or name in _NOT_ALWAYS else getattr(torch.ops.aten, name.rstrip("_"), None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def pointwise(call: Call) -> Any:
    x, rows = call.x, call.held
    if (call.is_in_place and call.args[0] is not x) or (call.name == "where" and len(call.args) + len(call.kwargs) < 3):
        raise NoRule
    back = x.ndim - rows.axis
    result = call.run(lambda each: each if each is x else own_rows(each, back, rows))
    if (
        rows.is_piece
        and not scope.runs_models_code
        and "div" in call.name
        and isinstance(divisor := call.args[-1], int)
    ):
        piece = scope.piece  # as in `(losses / len(x)).sum()`
        counts = (piece.rows, rows.size, x.numel(), *piece.counts)
        piece.is_mixed |= type(divisor) is RowCount or (piece.was_counted and divisor in counts)
    if rows.line is None and not scope.piece.is_micro_batch and not scope.running and "mul" in call.name:
        scope.piece.is_mixed |= any(map(_is_normalised, call.args))
    return mark(result, rows.on(result.ndim - back)) if isinstance(result, Tensor) else result


def _is_normalised(weights: Any) -> bool:
    """As `mask / mask.sum()` is, where the mask came from a replica's own loader and so was never marked."""
    is_plain = isinstance(weights, Tensor) and not placement(weights) and not weights.requires_grad
    return is_plain and weights.ndim > 0 and weights.is_floating_point() and abs(float(weights.sum()) - 1) < 1e-3


def cast(call: Call) -> Any:
    """Any other tensor among the arguments gives only its dtype and device."""
    result = call.run()
    is_of_part = call.argument(0, "input") is call.x
    return mark(result, call.held) if is_of_part and isinstance(result, Tensor) else result


def _contiguous(call: Call) -> Any:
    """A part of one row may be contiguous where the whole is not, so the result is never `x` itself."""
    x, rows = call.x, call.held
    if rows.line and rows.own_size == 1 and (rows.axis or x.stride(0) != x.numel()):
        x = x.clone()
    return mark(call.func(x.view_as(x), *call.args[1:], **call.kwargs), rows)


def draw(call: Call) -> Any:
    """Every rank draws the whole, so the numbers are those of one process."""
    call.require_one_part()
    drawn = call.func(call.x.new_empty(whole_shape(call.x)), *call.args[1:], **call.kwargs)
    return mark(call.held.take(drawn), call.held)


def drawing_apart(rows: Rows, x: Tensor, draws: Any) -> contextlib.AbstractContextManager[None]:
    return apart(rows.line.index, x.device) if draws and rows.line else contextlib.nullcontext()


def _dropout(call: Call) -> Any:
    call.require_one_part()
    draws = call.argument(1, "p") and call.argument(2, "training", call.kwargs.get("train"))
    if call.name != "dropout" and call.held.axis:
        raise NoRule
    with drawing_apart(call.held, call.x, draws):
        return mark(call.run(), call.held)


RULES: dict[str, Rule] = {
    **dict.fromkeys(CASTS, cast),
    **dict.fromkeys(DRAWS, draw),
    **dict.fromkeys(["dropout", "dropout2d", "dropout3d", "alpha_dropout"], _dropout),
    "contiguous": _contiguous,
}
