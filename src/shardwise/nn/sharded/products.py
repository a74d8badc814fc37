"""Rules for products. One of them multiplies by a weight that a grid holds in blocks, in every mode.

    x [rows / (depth * weights), in / inputs]  @  W [in / inputs, out / heads]  ->  summed over `inputs`

`x` is gathered from the residual stream's layout and `W` from its blocks, and again for the backward pass.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.collectives import all_reduce
from shardwise.nn import onednn
from shardwise.nn.sharded.operands import aligned, argument, shard_number
from shardwise.nn.sharded.placements import Shards, keeping, redistribute, shard_rows
from shardwise.nn.sharded.tensor import Rule, ShardedTensor, local_shard, shape_of, shards_of

_Again = tuple[Tensor, Callable[[Tensor], Tensor]]  # a shard, and how to gather an operand from it


class _Product(torch.autograd.Function):
    """Keeps the shards that its operands came from, and not those."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, x_again: _Again, weight_again: _Again) -> Tensor:
        for_x, for_weight = context.needs_input_grad[:2]
        context.save_for_backward(x_again[0] if for_weight else None, weight_again[0] if for_x else None)
        context.gathers = x_again[1], weight_again[1]
        return onednn.linear(x.detach(), weight.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise InvalidArgument('A model on a grid has no second derivatives. Use mode="1d".')
        x, weight = (
            None if part is None else gather(part).to(gradient.dtype)
            for part, gather in zip(context.saved_tensors, context.gathers, strict=True)
        )
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_x = None if weight is None else onednn.linear(gradient, weight.T)
        return of_x, None if x is None else onednn.linear(rows.T, x.reshape(len(rows), -1).T), None, None


def _on_grid(x: Tensor, weight: ShardedTensor, bias: Tensor | None) -> Any:
    """`weight` is [outputs, inputs]."""
    shape, mesh = shape_of(x), weight.mesh
    if weight.ndim != 2 or shape[-1:] != shape_of(weight)[1:] or 0 in shape or _is_weight(x):
        return None
    kept = keeping(weight.shards, lambda shard: not shard.is_stored)
    inputs, outputs = (tuple(shard.on(x.ndim - 1) for shard in kept if shard.axis == axis) for axis in (1, 0))
    rows = shard_rows(shape, mesh.row_group)

    def again(operand: Tensor, shards: Shards) -> _Again:
        return operand.detach(), partial(redistribute, source=shards_of(operand), target=shards)

    operands = local_shard(x, rows + inputs), local_shard(weight, kept), again(x, rows + inputs), again(weight, kept)
    result = _Product.apply(*operands)  # type: ignore[no-untyped-call]
    if inputs and (finer := shard_rows(shape, mesh.row_group, mesh.input_group)) != rows:
        result, rows = finer[-1].reduce_scatter(result), finer
    elif inputs:
        result = all_reduce(mesh.input_group, result)
    result = weight.like(result, rows + outputs)
    if bias is None:
        return result
    with torch._C._EnableTorchFunction():
        return result + bias.to(result.dtype)


def _by_rows(x: Tensor, multiply: Callable[[Tensor], Tensor], *others: Any) -> Any:
    """With a matrix that is not sharded, and so may be a rank's own heads."""
    if not isinstance(x, ShardedTensor) or x.is_weight or any(isinstance(each, ShardedTensor) for each in others):
        return None
    shards = keeping(x.shards, lambda shard: shard.axis < x.ndim - 1 and shard.group is not x.mesh.head_group)
    own = local_shard(x, shards)
    return x.like(multiply(own.view_as(own)), shards)


def _is_weight(x: Any) -> bool:
    return isinstance(x, ShardedTensor) and x.is_weight


def _transposed(weight: ShardedTensor) -> Any:
    return weight.like(weight.T, [shard.on(1 - shard.axis) for shard in weight.shards])


def _linear(_x: ShardedTensor, _func: Any, args: Any, kwargs: Any) -> Any:
    x, weight, bias = args[0], argument(args, kwargs, 1, "weight"), argument(args, kwargs, 2, "bias")
    if _is_weight(weight):
        return _on_grid(x, weight, bias)
    return _by_rows(x, lambda own: onednn.linear(own, weight, bias), weight, bias)


def _addmm(_x: ShardedTensor, _func: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or len(args) != 3 or args[0].ndim != 1:
        return None
    bias, x, weight = args
    if _is_weight(weight):
        return _on_grid(x, _transposed(weight), bias)
    return _by_rows(x, lambda own: onednn.linear(own, weight.T, bias), weight, bias)


def _matmul(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or len(args) != 2:
        return None
    first, second = args
    if second.ndim > 2:
        return _batched(x, func, args, kwargs) if first.ndim > 2 else None
    if _is_weight(second):
        return _on_grid(first, _transposed(second), None) if second.ndim == 2 else None
    return _by_rows(first, lambda own: func(own, second), second)


def _batched(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    """Each row of the first axis is a problem of its own."""
    operands = [*args, *kwargs.values()]
    if max(each.ndim for each in operands if isinstance(each, Tensor)) < 3:
        return None
    if (found := aligned(operands, lambda shard: shard.axis == 0 and shard.group is not x.mesh.head_group)) is None:
        return None
    parts, shards = found
    drops = shards and argument(args, kwargs, 4, "dropout_p")
    with x.rng.separate(shard_number(shards)) if drops else contextlib.nullcontext():
        result = func(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :], strict=True)))
    return x.like(result, shards)


def _embedding(table: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    ids = args[0]
    if func is not functional.embedding or table is not args[1] or not table.is_weight:
        return None
    if kwargs["max_norm"] is not None or kwargs["scale_grad_by_freq"] or kwargs["sparse"]:
        return None
    if ids.numel() and not 0 <= ids.min() <= ids.max() < shape_of(table)[0]:
        return None  # so that every rank raises
    kept = keeping(table.shards, lambda shard: shard.axis == 1 and not shard.is_stored)
    rows = shard_rows([*ids.shape, 0], table.mesh.row_group)
    vectors = func(local_shard(ids, rows), local_shard(table, kept), **kwargs)
    return table.like(vectors, rows + tuple(shard.on(ids.ndim) for shard in kept))


def _convolution(x: ShardedTensor, func: Any, args: Any, kwargs: Any) -> Any:
    if len(args) < 2 or args[0].ndim != args[1].ndim or not _is_weight(args[1]) or _is_weight(args[0]):
        return None
    rows = shard_rows(shape_of(args[0]), x.mesh.row_group, x.mesh.input_group)
    others = [local_shard(each, ()) if isinstance(each, Tensor) else each for each in args[1:]]
    return x.like(func(local_shard(args[0], rows), *others, **kwargs), rows)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["scaled_dot_product_attention", "baddbmm"], _batched),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **{"linear": _linear, "addmm": _addmm, "embedding": _embedding},
}
