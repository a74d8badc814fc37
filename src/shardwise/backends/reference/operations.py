"""One step's operations, run as they are called. None waits for the device, unless it has to reach another rank.

Products and attention give rows in the model's dtype. Norms and `add` give float32, so the residual stream has that.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.head_shares import share_of
from shardwise.backends.interface import (
    Activation,
    AdaptedMatrix,
    Attention,
    Convolution,
    GroupNorm,
    Indexer,
    LatentAttention,
    Mlp,
    Norm,
    Projection,
    Recurrence,
    Routing,
    base_of,
)
from shardwise.backends.reference.activations import FUNCTIONS, activated
from shardwise.backends.reference.adapters import apply_changes
from shardwise.backends.reference.attention import attend_by_scores, attend_fused
from shardwise.backends.reference.attention_merge import all_heads, merged
from shardwise.backends.reference.context import Context, View
from shardwise.backends.reference.experts import Experts
from shardwise.backends.reference.latent import LatentOperations
from shardwise.backends.reference.matrices import TorchMatrix
from shardwise.backends.reference.recurrence import recur
from shardwise.backends.reference.recurrent import convolve
from shardwise.backends.reference.routing import route
from shardwise.backends.reference.step import Step
from shardwise.backends.reference.workspace import Workspace, cast, upload


class TorchOperations:
    def __init__(self, workspace: Workspace, step: Step, capturing: bool) -> None:
        self._workspace, self._step, self._capturing, self._dtype = workspace, step, capturing, workspace.dtype
        self._latent = LatentOperations(step, workspace.dtype, self.reduce)
        self.captured: list[Tensor] = []
        self.shared: list[Tensor] = []

    def token_ids(self) -> Tensor:
        return self._step.ids.clone()

    def positions(self) -> Tensor:
        return self._step.positions.clone()

    def embed(
        self, table: TorchMatrix | AdaptedMatrix, first: int, by_position: bool = False, scale: float = 1.0
    ) -> Tensor:
        rows = (self._step.positions if by_position else self._step.ids) - first
        out: Tensor = base_of(table).look_up(rows)
        if isinstance(table, AdaptedMatrix):
            by_adapter = self._step.adapter_rows[False]
            apply_changes(out, rows, table.changes, by_adapter, lambda term, own: term.b(term.a.look_up(own)))
        return out if scale == 1 else out * scale

    def given(self, width: int) -> Tensor:
        chunks, device = self._step.chunks, self._step.device
        if all(chunk.vectors is None for chunk in chunks):
            return torch.zeros(len(self._step.ids), width, dtype=torch.float32, device=device)
        rows = [np.zeros((len(c.tokens), width), np.float32) if c.vectors is None else c.vectors for c in chunks]
        return upload(np.concatenate(rows), device, np.float32)

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.gate is None:
            return activated(self._product(x, projection.matrix, projection.gives_float32), None, projection.activation)
        x = cast(x, self._dtype)
        return activated(self._product(x, projection.matrix), self._product(x, projection.gate), projection.activation)

    def _product(self, x: Tensor, matrix: TorchMatrix | AdaptedMatrix, in_float32: bool = False) -> Tensor:
        out: Tensor = base_of(matrix)(x, in_float32)
        if isinstance(matrix, AdaptedMatrix):
            by_adapter = self._step.adapter_rows[len(x) < len(self._step.ids)]
            apply_changes(out, x, matrix.changes, by_adapter, lambda term, own: term.b(term.a(own)))
        return out

    def linears(self, x: Tensor, projections: Sequence[Projection]) -> Tensor:
        return reduce(self.join, (self.linear(x, each) for each in projections))

    def experts(self, x: Tensor, router_logits: Tensor, experts: Sequence[Mlp], routing: Routing) -> Tensor:
        held = self._workspace.once(partial(Experts, device=x.device), experts)
        return held(cast(x, self._dtype), *route(router_logits, routing, self._workspace), routing.weighs_inputs)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        spread = self._step.capacity.spread
        share = share_of(attention, spread)
        if not qkv.shape[0]:  # so it has only queries, which are as wide as their results
            return qkv
        if not share:
            return self._attend_kept(qkv, attention, None)[0] if attention.group_starts[-1] else qkv
        whole = all_heads(qkv, attention, share, self.reduce)
        mixed, own_masses = self._attend_kept(whole, attention, share.rank)
        log_masses = own_masses.new_zeros(spread, *own_masses.shape)
        log_masses[share.rank] = own_masses
        sinks = self._workspace.floats(attention.sinks) if attention.sinks else None
        return merged(mixed, log_masses, sinks, attention, share, self.reduce)

    def _attend_kept(self, qkv: Tensor, attention: Attention, rank: int | None) -> Sequence[Tensor]:
        """With a rank, only to the slots that it keeps. It then also gives its log masses, as `merged` takes them."""
        step, floats, heads = self._step, self._workspace.floats, attention.group_starts[-1]
        layout = self._workspace.once(partial(_HeadLayout.of, device=step.device), attention)
        queries = self._rotate_and_store(qkv.view(qkv.shape[0], -1, attention.head_dim), attention, rank or 0)
        slopes = floats(attention.slopes) if any(attention.slopes) else None
        is_fused = rank is None and slopes is None and not attention.soft_cap and not attention.sinks
        dtype = self._dtype if is_fused else torch.float32

        def attend(context: Context, queries: Tensor) -> Sequence[Tensor]:
            vectors = attention.cache.gather(context.slots, len(attention.group_starts) - 1, dtype)
            keys, values = (vectors if layout.kv_heads is None else vectors.index_select(2, layout.kv_heads)).unbind()
            if is_fused:
                return [attend_fused(context, queries, keys, values, attention.scale)]
            return attend_by_scores(context, queries, keys, values, attention.scale, attention.soft_cap, slopes)

        limits = attention.window, attention.is_window_aligned, attention.two_way
        view = View(attention.table, rank or 0, heads, *limits, outputs_only=qkv.shape[0] < step.ids.shape[0])
        results = step.contexts(view).map(attend, cast(queries, dtype).unflatten(1, (-1, layout.group)))
        if rank is None and attention.sinks:
            kept = (results[1] - floats(attention.sinks).view(-1, layout.group)).sigmoid()
            results = [results[0] * kept[..., None]]
        return [each.flatten(1) for each in results]

    def _rotate_and_store(self, heads: Tensor, attention: Attention, rank: int) -> Tensor:
        """In place. Gives the queries."""
        step, count, kv_heads = self._step, attention.group_starts[-1], attention.new_kv_heads
        parts = heads.split_with_sizes([count, kv_heads, kv_heads], 1)
        for part, norm in zip(parts, (attention.query_norm, attention.key_norm, attention.value_norm), strict=True):
            if norm and part.shape[1]:
                part.copy_(self.norm(part, norm))
        if attention.rotary.frequencies:
            both = heads[:, : count + kv_heads]
            step.rotated(both, attention.rotary, out=both)
        if attention.stores:
            step.store(attention.cache, attention.table, rank, heads[:, count:].unflatten(1, (2, kv_heads)))
        if not (scaling := attention.query_scaling):
            return parts[0]
        positions = step.positions if len(heads) == len(step.ids) else step.positions[step.wanted]
        return parts[0] * (1 + scaling.factor * ((positions[:, None, None] + scaling.offset) // scaling.period).log1p())

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return convolve(self._step.segments, x.float(), convolution, self._workspace)

    def attend_latent(
        self, queries: Tensor, latent: Tensor, key: Tensor, attention: LatentAttention, selection: Tensor | None = None
    ) -> Tensor:
        return self._latent.attend(queries, latent, key, attention, selection)

    def select(self, queries: Tensor, key: Tensor, weights: Tensor, indexer: Indexer) -> Tensor:
        return self._latent.select(queries, key, weights, indexer)

    def recur(self, qkv: Tensor, steps: Tensor, recurrence: Recurrence) -> Tensor:
        return recur(self._step.segments, qkv.float(), steps.float(), recurrence, self._workspace)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x, floats = cast(x, torch.float32), self._workspace.floats
        if norm.centered:
            x = x - x.mean(-1, keepdim=True)
        x = torch.rms_norm(x, x.shape[-1:], None if norm.weight is None else floats(norm.weight), norm.epsilon)
        return x if norm.bias is None else x + floats(norm.bias)

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        if not norm.groups:
            return x
        out = x.to(torch.float32, copy=True)
        sums = torch.stack([out[:, g.counted.start : g.counted.stop].square().sum(-1) for g in norm.groups], -1)
        sums = self.reduce(sums) if norm.is_split else sums
        for group, total in zip(norm.groups, sums.split(1, -1), strict=True):
            out[:, group.columns.start : group.columns.stop] *= torch.rsqrt(total / group.size + norm.epsilon)
        out[:, : len(norm.weight)] *= self._workspace.floats(norm.weight)
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return cast(a, torch.float32) + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return cast(x, torch.float32) * factor

    def multiply(self, x: Tensor, gate: Tensor, activation: Activation | None = None) -> Tensor:
        return x * (FUNCTIONS[activation.function](gate, *activation.parameters) if activation else gate)

    def columns(self, x: Tensor, kept: range) -> Tensor:
        return x[:, kept.start : kept.stop].clone(memory_format=torch.contiguous_format)

    def join(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], -1)

    def reduce(self, partial: Tensor) -> Tensor:
        return self._workspace.communicator.all_reduce(partial.contiguous())

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._step.wanted)

    def capture(self, x: Tensor) -> None:
        if self._capturing:
            outputs = self.keep_outputs(x) if len(x) == len(self._step.ids) else x
            self.captured.append(outputs.to(torch.float32, copy=True))

    def share(self, x: Tensor) -> None:
        self.shared.append(x.to(torch.float32, copy=True))


class _HeadLayout(NamedTuple):
    group: int  # query heads for each KV head
    kv_heads: Tensor | None  # where the ranks cut a group, each query head gets its own copy of its KV head

    @staticmethod
    def of(attention: Attention, device: torch.device) -> "_HeadLayout":
        groups = [stop - start for start, stop in pairwise(attention.group_starts)]
        if len(set(groups)) == 1:
            return _HeadLayout(groups[0], None)
        return _HeadLayout(1, upload(np.arange(len(groups)).repeat(groups), device))
