"""Rules for products, attention, lookups and norms."""

import string
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.global_tensor.checks import check_same_op
from shardwise.global_tensor.collectives import all_reduce
from shardwise.global_tensor.fallback import plain
from shardwise.global_tensor.op_call import NoRule, OpCall, Rule, own_rows
from shardwise.global_tensor.placements import BatchShard, is_batch_shard
from shardwise.global_tensor.rules.pointwise import separate_rng_if
from shardwise.global_tensor.rules.shapes import by_example, on_last_axes
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.tensor import from_local

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup


def _norm(call: OpCall) -> Any:
    return on_last_axes(len(torch.Size(call.argument(1, "normalized_shape"))))(call)


def _embedding(call: OpCall) -> Any:
    call.require_one_part()
    if call.func is not functional.embedding or call.kwargs["max_norm"] or call.kwargs["scale_grad_by_freq"]:
        raise NoRule
    return from_local(call.run(), call.placement)


def _matmul(call: OpCall) -> Any:
    if len(call.args) != 2 + (call.name in ("addmm", "baddbmm")):
        raise NoRule
    x, rows = call.x, call.placement
    *added, first, second = call.args
    back = x.ndim - rows.axis
    if back > 2 and min(first.ndim, second.ndim) > 1:  # each row is a product of its own
        result = call.run(lambda each: own_rows(each, back, rows))
        return from_local(result, rows.on(result.ndim - back))
    if first is not x or back < 2 or second.ndim > 2 or is_batch_shard(second):
        raise NoRule
    return from_local(call.func(*(own_rows(each, back, rows) for each in added), first, second, **call.kwargs), rows)


def _attention(call: OpCall) -> Any:
    x, rows = call.x, call.placement
    back = x.ndim - rows.axis
    if back < (4 if call.argument(7, "enable_gqa") else 3):
        raise NoRule
    with separate_rng_if(rows, x, call.argument(4, "dropout_p")):
        result = call.run(lambda each: own_rows(each, back, rows))
    return from_local(result, rows.on(result.ndim - back))


def _einsum(call: OpCall) -> Any:
    equation, *operands = call.args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation:
        raise NoRule
    *given, wanted = equation.replace(" ", "").replace("->", ",").split(",")
    if len(given) != len(operands):
        raise NoRule
    spare = "".join(each for each in string.ascii_letters if each not in equation)
    hidden = [each.ndim - len(names) + 3 if "..." in names else 0 for names, each in zip(given, operands, strict=True)]
    given = [names.replace("...", spare[len(spare) - count :]) for names, count in zip(given, hidden, strict=True)]
    wanted = wanted.replace("...", spare[len(spare) - max(hidden) :])
    letter = next(names for names, each in zip(given, operands, strict=True) if each is call.x)[call.placement.axis]
    own = []
    for names, each in zip(given, operands, strict=True):
        if letter not in wanted or names.count(letter) > 1 or (letter not in names and is_batch_shard(each)):
            raise NoRule
        own.append(own_rows(each, len(names) - names.index(letter), call.placement) if letter in names else each)
    return from_local(torch.einsum(equation, *own), call.placement.on(wanted.index(letter)))


def _replicas_with_other_rows(rows: BatchShard) -> "AxisGroup | None":
    return rows.group or (scope.batch.replicas if rows.copies == 1 else None)


def _batch_norm(call: OpCall) -> Any:
    """While it trains, its statistics are those of every replica's rows."""
    call.require_one_part()
    rows, options = call.placement, call.kwargs
    if call.func is not functional.batch_norm or rows.axis == 1:
        raise NoRule
    group = _replicas_with_other_rows(rows)
    if not options["training"] or group is None:
        return from_local(call.run(), rows)
    x = plain(call.x)
    check_same_op([group], "batch_norm", x.shape[1:2])
    axes, by_channel = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    count = sum(group.gather_objects(x.numel() // x.shape[1]))
    mean = all_reduce(group, exact.sum(axes)) / count
    centred = exact - mean.view(by_channel)
    variance = all_reduce(group, centred.square().sum(axes)) / count
    for running, value in zip(call.args[1:3], (mean, variance * count / max(count - 1, 1)), strict=True):
        if running is not None:
            running.data.lerp_(value.detach().to(running.dtype), options["momentum"])
    scale, weight, bias = torch.rsqrt(variance + options["eps"]), options["weight"], options["bias"]
    result: Tensor = centred * (scale if weight is None else scale * weight).view(by_channel)
    return from_local((result if bias is None else result + bias.view(by_channel)).to(x.dtype), rows)


def _instance_norm(call: OpCall) -> Any:
    """Each row is normalized alone, but the running statistics move by the mean over every replica's rows."""
    if call.func is not functional.instance_norm:
        raise NoRule
    result, rows, options = by_example(call), call.placement, call.kwargs
    group = _replicas_with_other_rows(rows)
    if options["use_input_stats"] and options["running_mean"] is not None and group is not None:
        check_same_op([group], "instance_norm", call.x.shape[1:2])
        share = len(call.x) / sum(group.gather_objects(len(call.x)))
        for running in (options["running_mean"], options["running_var"]):
            running.data.copy_(all_reduce(group, running.double() * share))
    return result


RULES: dict[str, Rule] = {
    **dict.fromkeys(["layer_norm", "rms_norm"], _norm),
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "baddbmm"], _matmul),
    "scaled_dot_product_attention": _attention,
    "linear": on_last_axes(1),
    "embedding": _embedding,
    "einsum": _einsum,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
}
