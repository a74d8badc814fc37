"""Rules for operations on single values, and for statistics, norms and the loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.global_tensor.collectives import all_reduce
from shardwise.nn.intercept import norms_by
from shardwise.nn.sharded.cross_entropy import check_labels, split_cross_entropy
from shardwise.nn.sharded.operands import aligned, argument, shard_number
from shardwise.nn.sharded.placements import redistribute
from shardwise.nn.sharded.tensor import Rule, ShardedTensor, shape_of


def elementwise(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    if (found := aligned([*args, *kwargs.values()])) is None:
        return None
    parts, shards = found
    result = func(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :], strict=True)))
    return x.like(result, shards) if isinstance(result, Tensor) else result


def _where(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    return elementwise(x, func, args, kwargs) if len(args) == 3 else None


def _cast(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    return x.like(result) if isinstance(result, Tensor) else result


def _detach(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    """So that a change to a weight is still noticed. An activation is gathered, since a hook may be keeping it."""
    return _cast(x, func, args, kwargs) if x.is_weight else None


def _dropout(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    if func is not functional.dropout or x.is_weight:
        return None
    if not kwargs["training"] or not kwargs["p"]:
        return x
    with x.rng.separate(shard_number(x.shards)):
        return _cast(x, func, args, kwargs)


def _statistic(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    dim = argument(args, kwargs, 1, "dim")
    if x is not args[0] or x.is_weight or type(dim) is not int:
        return None
    axis = range(x.ndim)[dim]
    across = [shard for shard in x.shards if shard.axis == axis]
    others = [shard for shard in x.shards if shard.axis != axis]
    if across and (func.__name__ not in ("sum", "mean") or not x.is_floating_point()):
        return None
    result = func(*args, **kwargs)
    if across and func.__name__ == "mean":
        result = result * (x.shape[axis] / across[0].size)
    for shard in across:
        result = all_reduce(shard.group, result)
    lost = x.ndim - result.ndim
    return x.like(result, [shard.on(shard.axis - lost * (shard.axis > axis)) for shard in others])


def _norm(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, ShardedTensor)]
    if x is not args[0] or len(operands) > 1 or x.is_weight or list(args[1]) != shape_of(x)[-1:]:
        return None
    if all(shard.axis < x.ndim - 1 for shard in x.shards):
        return _cast(x, func, args, kwargs)
    if (norm := _SPLIT_NORMS.get(func)) is None:
        return None
    with torch._C._EnableTorchFunction():
        return norm(x.contiguous(), *args[1:], **kwargs)  # as torch's own result is


def _cross_entropy(x: ShardedTensor, _func: Any, args: Any, kwargs: Any) -> Any:
    target, ignored = args[1], kwargs["ignore_index"]
    is_plain = (
        all(kwargs[name] is None for name in ("weight", "size_average", "reduce")) and not kwargs["label_smoothing"]
    )
    rows, classes = (tuple(shard for shard in x.shards if shard.axis == axis) for axis in (0, 1))
    if x is not args[0] or x.is_weight or x.ndim != 2 or len(classes) > 1 or not is_plain:
        return None
    if isinstance(target, ShardedTensor) or list(target.shape) != shape_of(x)[:1] or target.dtype != torch.int64:
        return None
    check_labels(target, shape_of(x)[1], ignored)
    own = redistribute(target, (), rows)
    if classes:
        losses = split_cross_entropy(x, own, classes[0].group, classes[0].own, ignored)
        if classes[0].logits:
            classes[0].logits.gave_loss = True
    else:
        losses = functional.cross_entropy(x, own, ignore_index=ignored, reduction="none")
    losses = redistribute(losses, rows, ())
    if kwargs["reduction"] == "mean":
        return losses.sum() / (target != ignored).sum()
    return losses.sum() if kwargs["reduction"] == "sum" else losses


_SPLIT_NORMS = norms_by(lambda x: x.mean(-1, keepdim=True))
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")
_FUNCTIONS = (
    *("rsqrt", "sqrt", "square", "exp", "erf", "abs", "tanh", "sigmoid", "clamp", "masked_fill"),
    *("gelu", "silu", "relu", "leaky_relu", "softplus", "mish"),
)
RULES: dict[str, Rule] = {
    **{form.format(name): elementwise for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")},
    **dict.fromkeys(_FUNCTIONS, elementwise),
    **dict.fromkeys(["to", "type", "type_as", "float", "clone", "contiguous"], _cast),
    **dict.fromkeys(["sum", "mean", "var", "amax"], _statistic),
    **dict.fromkeys(["layer_norm", "rms_norm"], _norm),
    **{"where": _where, "detach": _detach, "dropout": _dropout, "cross_entropy": _cross_entropy},
}
