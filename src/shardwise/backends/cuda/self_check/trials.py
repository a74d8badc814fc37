"""A trial of each operation. Each has inputs of its own, so that rounding errors do not add up or change a choice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.self_check.sides import IDS, Side, sampled_rows
from shardwise.backends.interface import (
    Activation,
    AdaptedMatrix,
    Attention,
    Cache,
    Convolution,
    GroupNorm,
    Indexer,
    LatentAttention,
    Matrix,
    MatrixChange,
    Mlp,
    Norm,
    Projection,
    Recurrence,
    Routing,
)

ADAPTERS = 2  # that the steps use, if any trial has adapters
_WINDOW = 48  # so that the trial's prompts outgrow it
_LEAST_SELECTED = 256  # all of a trial's tokens, since rounding would decide which of two similar ones is left out
_CACHE_SLACK = {"int8": 0.05, "fp8": 0.2}  # the two sides may round a cached value to neighbouring codes


@dataclass(frozen=True)
class Trial:
    name: str
    compute: Callable[..., Any]  # from the operations, and the step's rows of each table
    tables: Sequence[Tensor]  # [IDS, ...]
    reads_step: bool = False  # otherwise a token's result depends only on its rows
    columns: Tensor | None = None  # those of the result that are compared, unless all are
    slack: float = 0.0  # beside the dtype's tolerance


def embedding(side: Side, table: Matrix) -> Trial:
    own = side.matrix(table, [range(min(IDS, table.outputs))])
    return Trial(f"the {side.model.format_of(table)} embedding", lambda ops: ops.embed(own, 0), [], reads_step=True)


def linear(side: Side, projection: Projection, in_float32: bool) -> Trial:
    rows, x = sampled_rows(projection.matrix), side.inputs_for(projection.matrix, in_float32)
    own, name = side.projection(projection, rows), _product(side, projection.matrix)
    return Trial(name, lambda ops, x: ops.linear(x, own), [x], columns=side.kept_columns(rows))


def linears(side: Side, projections: Sequence[Projection]) -> Trial:
    own, columns, first = [], list[range](), 0
    for each in projections:
        own.append(side.projection(each, rows := sampled_rows(each.matrix)))
        columns += [range(first + run.start, first + run.stop) for run in rows]
        first += each.matrix.outputs
    name = f"{' and '.join(side.model.format_of(each.matrix) for each in projections)} weights side by side"
    x = side.inputs_for(projections[0].matrix)
    return Trial(
        f"the product with {name}", lambda ops, x: ops.linears(x, own), [x], columns=side.kept_columns(columns)
    )


def adapted_embedding(side: Side, table: AdaptedMatrix) -> Trial:
    base = side.matrix(table.base, [range(min(IDS, table.outputs))])
    own = AdaptedMatrix(base, _random_changes(side, table, [range(table.inputs)]), base.outputs)
    return Trial("an embedding with adapters", lambda ops: ops.embed(own, 0), [], reads_step=True)


def adapted_linear(side: Side, matrix: AdaptedMatrix) -> Trial:
    rows, x = sampled_rows(matrix), side.inputs_for(matrix.base)
    base = side.matrix(matrix.base, rows)
    own = Projection(AdaptedMatrix(base, _random_changes(side, matrix, rows), base.outputs))
    return Trial("a product with adapters", lambda ops, x: ops.linear(x, own), [x], True, side.kept_columns(rows))


def experts(side: Side, mlps: Sequence[Mlp], routing: Routing, has_float32_logits: bool) -> Trial:
    """Two experts of each kind stand for all, in an order with no pattern."""
    kinds: dict[object, list[Mlp]] = {}
    by_expert = []
    for mlp in mlps:
        matrices = mlp.up.matrix, mlp.up.gate, mlp.down.matrix
        alike = kinds.setdefault(tuple(each and side.model.kind_of(each) for each in matrices), [])
        if len(alike) < 2:
            alike.append(Mlp(side.whole(mlp.up), side.whole(mlp.down)))
            by_expert.append(alike[-1])
        else:
            by_expert.append(alike[side.random.integers(2)])
    ranks = side.random.random((IDS, len(mlps))).argsort(1) - len(mlps) // 2  # no two of a row's logits are close
    logits = side.table(ranks * 2.0 ** (3 - len(mlps).bit_length()), has_float32_logits)
    held, own = max((mlp.up.matrix for mlp in mlps), key=lambda each: each.outputs), side.with_mild_vectors(routing)
    name = f"the {side.model.format_of(held)} experts"
    return Trial(name, side.experts(by_expert, own), [side.inputs_for(held), logits])


def attention(side: Side, layer: Attention, width: int) -> Trial:
    window, scale = layer.window and min(layer.window, _WINDOW), layer.head_dim**-0.5
    own = replace(side.with_mild_vectors(layer), cache=side.cache(layer.cache), window=window, scale=scale)
    slack = _slack(layer.cache)
    return Trial("attention", lambda ops, qkv: ops.attend(qkv, own), [side.normal(width)], True, slack=slack)


def latent_attention(
    side: Side, layer: LatentAttention, widths: Sequence[int], indexer: Indexer | None, indexer_widths: Sequence[int]
) -> Trial:
    own = replace(
        layer,
        caches=(side.cache(layer.caches[0]), side.cache(layer.caches[1])),
        absorb=side.dense(side.random_values(layer.absorb)),
        expand=side.dense(side.random_values(layer.expand)),
        scale=sum(widths[1:]) ** -0.5,
    )
    if indexer:
        indexer = replace(indexer, cache=side.cache(indexer.cache), chosen=max(indexer.chosen, _LEAST_SELECTED))

    def compute(ops: Any, queries: Tensor, latent: Tensor, key: Tensor, *indexed: Tensor) -> Any:
        return ops.attend_latent(queries, latent, key, own, ops.select(*indexed, indexer) if indexer else None)

    tables = [*map(side.normal, widths), *map(side.positive, indexer_widths)]
    return Trial("latent attention", compute, tables, True, slack=_slack(layer.caches[0]))


def convolution(side: Side, layer: Convolution, width: int) -> Trial:
    own = replace(side.with_mild_vectors(layer), state=side.state(layer.state))
    return Trial("the convolution", lambda ops, x: ops.convolve(x, own), [side.normal(width)], True)


def recurrence(side: Side, layer: Recurrence, widths: Sequence[int], has_float32_steps: bool) -> Trial:
    mild = side.with_mild_vectors(layer)
    own = replace(mild, state=side.state(layer.state), rates=mild.rates / 16)  # so that earlier tokens matter
    tables = [side.normal(widths[0]), side.normal(widths[1], in_float32=has_float32_steps)]
    return Trial("the recurrence", lambda ops, qkv, steps: ops.recur(qkv, steps, own), tables, True)


def norm(side: Side, layer: Norm, width: int, in_float32: bool, of_sum: bool) -> Trial:
    own, tables = side.with_mild_vectors(layer), [side.normal(width, in_float32=in_float32)]
    if not of_sum:
        return Trial("a norm", lambda ops, x: ops.norm(x, own), tables)

    def compute(ops: Any, a: Tensor, b: Tensor) -> Any:
        total = ops.add(a, b)
        return ops.add(ops.norm(total, own), total)

    return Trial("the norm of a sum", compute, [*tables, side.normal(width)])


def group_norm(side: Side, layer: GroupNorm, width: int, in_float32: bool) -> Trial:
    """With no other ranks to add theirs, it counts all of its own columns."""
    groups = tuple(each._replace(counted=each.columns) for each in layer.groups)
    own = replace(side.with_mild_vectors(layer), groups=groups)
    return Trial("a group norm", lambda ops, x: ops.group_norm(x, own), [side.normal(width, in_float32=in_float32)])


def gating(side: Side, activation: Activation | None, widths: Sequence[int], in_float32: Sequence[bool]) -> Trial:
    tables = [side.normal(width, in_float32=is_wide) for width, is_wide in zip(widths, in_float32, strict=True)]
    return Trial("a gate", lambda ops, x, gate: ops.multiply(x, gate, activation), tables)


def module_product(side: Side, matrix: Matrix, has_bias: bool) -> Trial:
    rows, biases = sampled_rows(matrix), side.random.standard_normal(matrix.outputs, np.float32)
    own, columns = side.matrix(matrix, rows), side.kept_columns(rows)
    bias = side.table(np.concatenate([biases[run] for run in rows]) if columns is None else biases)
    name, tables = _product(side, matrix), [side.inputs_for(matrix)]
    return Trial(name, lambda _, x: side.kernels.multiply(x, own, bias if has_bias else None), tables, columns=columns)


def module_experts(side: Side, stack: Sequence[Matrix]) -> Trial:
    """The rows choose among a few, which include each kind."""
    rows, by_kind = sampled_rows(stack[0]), {side.model.kind_of(each): place for place, each in enumerate(stack)}
    own, places = side.stack(stack, sorted({0, len(stack) // 3, len(stack) - 1, *by_kind.values()}), rows)
    choices = torch.from_numpy(side.random.choice(places, IDS)).to(side.device)
    return Trial(
        f"the {side.model.format_of(stack[0])} experts",
        lambda _, x, choices: side.kernels.multiply_chosen(x, own, choices),
        [side.inputs_for(stack[0]), choices],
        columns=side.kept_columns(rows),
    )


def module_embedding(side: Side, table: Matrix) -> Trial:
    own, ids = side.matrix(table, [range(min(IDS, table.outputs))]), torch.arange(IDS, device=side.device)
    return Trial(f"the {side.model.format_of(table)} embedding", lambda _, ids: side.kernels.look_up(ids, own), [ids])


def _random_changes(side: Side, matrix: AdaptedMatrix, rows: Sequence[range]) -> tuple[MatrixChange, ...]:
    """Of the shapes of two of its own, whose values may be too small to matter."""
    changes, kept = [MatrixChange()], np.concatenate(rows)
    for like in (sorted(matrix.changes[1:], key=lambda each: -len(each.terms)) * ADAPTERS)[:ADAPTERS]:
        terms = [(side.random_values(a), side.random_values(b), first) for a, b, first in like.terms]
        changes.append(side.change(terms, list(map(side.with_mild_vectors, like[1:])), kept))
    return tuple(changes)


def _product(side: Side, matrix: Matrix) -> str:
    return f"the product with {matrix.outputs} x {matrix.inputs} {side.model.format_of(matrix)} weights"


def _slack(cache: Cache) -> float:
    return _CACHE_SLACK.get(cache.dtype, 0.0)
