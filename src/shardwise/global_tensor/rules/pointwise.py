"""Rules for operations on single values."""

import contextlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.op_call import STRIDES, NoRule, OpCall, Rule, own_rows
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.randomness import separate_rng
from shardwise.global_tensor.scope import RowCount, scope
from shardwise.global_tensor.tensor import from_local, placement_of
from shardwise.global_tensor.torch_ops import has_pointwise_tag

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
    *("cpu", "cuda", "pin_memory", "clone", "contiguous", "detach", "detach_", "as_tensor", "asarray", "tensor"),
    *("resolve_conj", "zeros_like", "ones_like", "empty_like", "full_like"),
}
# torch tags them as pointwise, but they do not always give one tensor of that shape.
_NOT_ALWAYS = {"max", "min", "rrelu", "clone", "equal", "frexp"}
DRAWS = {"rand_like", "randn_like", "randint_like"}


@cache
def is_pointwise(name: str) -> bool:
    if name in _UNTAGGED or name.removesuffix("_") in _UNTAGGED:
        return True
    return not name.startswith("__") and name not in _NOT_ALWAYS and has_pointwise_tag(name.rstrip("_"))


def pointwise(call: OpCall) -> Any:
    x, rows = call.x, call.placement
    if (call.is_in_place and call.args[0] is not x) or (call.name == "where" and len(call.args) + len(call.kwargs) < 3):
        raise NoRule
    back = x.ndim - rows.axis
    result = call.run(lambda each: each if each is x else own_rows(each, back, rows))
    if (
        rows.is_local_batch
        and not scope.runs_models_code
        and "div" in call.name
        and isinstance(divisor := call.args[-1], int)
    ):
        batch = scope.batch  # as in `(losses / len(x)).sum()`
        counts = (batch.rows, rows.size, x.numel(), *batch.counts)
        batch.is_mixed |= type(divisor) is RowCount or (batch.was_counted and divisor in counts)
    if rows.group is None and not scope.batch.is_micro_batch and not scope.running and "mul" in call.name:
        scope.batch.is_mixed |= any(map(_is_normalised, call.args))
    return from_local(result, rows.on(result.ndim - back)) if isinstance(result, Tensor) else result


def _is_normalised(weights: Any) -> bool:
    """As `mask / mask.sum()` is, where the mask came from a replica's own loader and so was never marked."""
    is_plain = isinstance(weights, Tensor) and not placement_of(weights) and not weights.requires_grad
    return is_plain and weights.ndim > 0 and weights.is_floating_point() and abs(float(weights.sum()) - 1) < 1e-3


def cast(call: OpCall) -> Any:
    """Any other tensor among the arguments gives only its dtype and device."""
    result = call.run()
    is_of_part = call.argument(0, "input") is call.x
    return from_local(result, call.placement) if is_of_part and isinstance(result, Tensor) else result


def _contiguous(call: OpCall) -> Any:
    """The result is never `x` itself, whose gathered copy would then be known on only some ranks."""
    return from_local(call.func(call.x.view_as(call.x), *call.args[1:], **call.kwargs), call.placement)


def draw(call: OpCall) -> Any:
    """Every rank draws the whole, so the numbers are those of one process."""
    call.require_one_part()
    whole = STRIDES.on_meta(call.x)
    drawn = call.func(torch.empty_like(whole, device=call.x.device), *call.args[1:], **call.kwargs)
    return from_local(call.placement.take(drawn).clone(), call.placement)


def separate_rng_if(rows: BatchShard, x: Tensor, draws: Any) -> contextlib.AbstractContextManager[None]:
    return separate_rng(rows.group.index, x.device) if draws and rows.group else contextlib.nullcontext()


def _dropout(call: OpCall) -> Any:
    call.require_one_part()
    draws = call.argument(1, "p") and call.argument(2, "training", call.kwargs.get("train"))
    if call.name != "dropout" and call.placement.axis:
        raise NoRule
    with separate_rng_if(call.placement, call.x, draws):
        return from_local(call.run(), call.placement)


RULES: dict[str, Rule] = {
    **dict.fromkeys(CASTS, cast),
    **dict.fromkeys(DRAWS, draw),
    **dict.fromkeys(["dropout", "dropout2d", "dropout3d", "alpha_dropout"], _dropout),
    "contiguous": _contiguous,
}
