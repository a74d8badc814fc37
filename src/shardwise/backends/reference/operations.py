"""One step's operations, run as they are called. Activations are float32; products use the weights' dtype."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.head_shares import share_of
from shardwise.backends.interface import (
    Activation,
    AdaptedMatrix,
    Attention,
    Capacity,
    Chunk,
    Convolution,
    GroupNorm,
    Indexer,
    LatentAttention,
    Mlp,
    Norm,
    Projection,
    Recurrence,
    Rotary,
    Routing,
    base_of,
)
from shardwise.backends.reference.activations import FUNCTIONS, activated
from shardwise.backends.reference.adapters import apply_changes, rows_by_adapter
from shardwise.backends.reference.attention_merge import all_heads, merged
from shardwise.backends.reference.context import Context
from shardwise.backends.reference.latent import LatentOperations
from shardwise.backends.reference.quantized import QuantizedWeight
from shardwise.backends.reference.recurrence import recur
from shardwise.backends.reference.recurrent import convolve
from shardwise.backends.reference.routing import route
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.tensors.dtypes import Array

_MAX_SCORES = 1 << 20  # computed at once, so that a long context needs little working memory


class TorchMatrix(NamedTuple):
    weight: Tensor | QuantizedWeight
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def __call__(self, x: Tensor, in_float32: bool = False) -> Tensor:
        if isinstance(self.weight, Tensor):
            weight = self.weight.float() if in_float32 else self.weight
            product = functional.linear(x.to(weight.dtype), weight).float()
        else:
            product = self.weight.multiply(x)
        return product if self.bias is None else product + self.bias


class TorchOperations:
    def __init__(
        self, chunks: Sequence[Chunk], capturing: bool, group: ProcessGroup, device: torch.device, capacity: Capacity
    ) -> None:
        self._chunks, self._capturing, self._group = chunks, capturing, group
        self._spread = capacity.spread
        self.captured: list[Array] = []
        self.shared: list[Array] = []
        self._ids = torch.tensor([token for chunk in chunks for token in chunk.tokens], device=device)
        self._lengths = [len(chunk.tokens) for chunk in chunks]
        self._contexts = [[Context(chunk, table, capacity, device) for table in chunk.tables] for chunk in chunks]
        self._positions = torch.tensor([each for chunk in chunks for each in chunk.positions()], device=device)
        wanted = [left <= chunk.outputs for chunk in chunks for left in range(len(chunk.tokens), 0, -1)]
        self._wanted = torch.tensor(wanted, device=device)
        self._sequence_lengths = torch.tensor([chunk.length for chunk in chunks for _ in chunk.tokens], device=device)

    def token_ids(self) -> Tensor:
        return self._ids.clone()

    def positions(self) -> Tensor:
        return self._positions.clone()

    def embed(
        self, table: TorchMatrix | AdaptedMatrix, first: int, by_position: bool = False, scale: float = 1.0
    ) -> Tensor:
        rows = (self._positions if by_position else self._ids) - first

        def look_up(matrix: TorchMatrix, rows: Tensor) -> Tensor:
            held = (rows >= 0) & (rows < len(matrix.weight))
            out = torch.zeros(len(rows), matrix.weight.shape[1], device=rows.device)
            out[held] = matrix.weight[rows[held]].float()
            return out

        out = look_up(base_of(table), rows)
        if isinstance(table, AdaptedMatrix):
            by_adapter = rows_by_adapter(self._chunks, False, rows.device)
            apply_changes(out, rows, table.changes, by_adapter, lambda term, own: term.b(look_up(term.a, own)))
        return out * scale

    def given(self, width: int) -> Tensor:
        rows = [np.zeros((len(c.tokens), width), np.float32) if c.vectors is None else c.vectors for c in self._chunks]
        return torch.from_numpy(np.concatenate(rows)).to(self._ids.device)

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        out = self._product(x, projection.matrix, projection.gives_float32)
        gate = None if projection.gate is None else self._product(x, projection.gate)
        return activated(out, gate, projection.activation)

    def _product(self, x: Tensor, matrix: TorchMatrix | AdaptedMatrix, in_float32: bool = False) -> Tensor:
        out: Tensor = base_of(matrix)(x, in_float32)
        if isinstance(matrix, AdaptedMatrix):
            by_adapter = rows_by_adapter(self._chunks, len(x) < len(self._ids), x.device)
            apply_changes(out, x, matrix.changes, by_adapter, lambda term, own: term.b(term.a(own)))
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: Sequence[Mlp], routing: Routing) -> Tensor:
        choices, weights = route(router_logits, routing)
        out = torch.zeros_like(x)
        for index in choices.unique().tolist():
            if not (expert := experts[index]).up.matrix.outputs:
                continue
            rows, places = torch.where(choices == index)
            weight = weights[rows, places, None]
            inner = self.linear(x[rows] * weight if routing.weighs_inputs else x[rows], expert.up)
            out[rows] += self.linear(inner, expert.down) * (1 if routing.weighs_inputs else weight)
        return out

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        share = share_of(attention, self._spread)
        if not len(qkv):  # so it has only queries, which are as wide as their results
            return qkv
        if not share:
            return self._attend_kept(qkv, attention, None, None)
        log_masses = qkv.new_zeros(self._spread, len(qkv), attention.group_starts[-1])
        whole = all_heads(qkv, attention, share, self.reduce)
        mixed = self._attend_kept(whole, attention, share.rank, log_masses[share.rank])
        sinks = qkv.new_tensor(attention.sinks) if attention.sinks else None
        return merged(mixed, log_masses, sinks, attention, share, self.reduce)

    def _attend_kept(self, qkv: Tensor, attention: Attention, rank: int | None, log_masses: Tensor | None) -> Tensor:
        """With a rank, only to the slots that it keeps. It then fills `log_masses`, as `merged` takes them."""

        def kept(keepers: Tensor) -> Tensor | slice:
            return slice(None) if rank is None else keepers == rank

        groups = [stop - start for start, stop in pairwise(attention.group_starts)]
        if not groups:
            return qkv
        heads = qkv.view(len(qkv), -1, attention.head_dim)
        queries, keys, values = heads.split([sum(groups), *[attention.new_kv_heads] * 2], dim=1)
        has_all = len(qkv) == len(self._ids)
        tokens = slice(None) if has_all else self._wanted
        queries = self._rotate(queries, attention.query_norm, attention.rotary, tokens)
        if scaling := attention.query_scaling:
            periods = (self._positions[tokens, None, None] + scaling.offset) // scaling.period
            queries *= 1 + scaling.factor * periods.log1p()
        contexts = [by_table[attention.table] for by_table in self._contexts]
        if attention.stores:
            keys = self._rotate(keys, attention.key_norm, attention.rotary, tokens)
            values = self.norm(values, attention.value_norm) if attention.value_norm else values
            ends = list(zip(contexts, self._lengths, strict=True))
            slots, stored = (
                torch.cat([c.slots[-n:] for c, n in ends]),
                kept(torch.cat([c.keepers[-n:] for c, n in ends])),
            )
            attention.cache.store(slots[stored], torch.stack([keys, values], dim=1)[stored])
        slopes, sinks, out = (
            qkv.new_tensor(attention.slopes),
            qkv.new_tensor(attention.sinks),
            torch.empty_like(queries),
        )
        counts = self._lengths if has_all else [chunk.outputs for chunk in self._chunks]
        for context, length, (begin, end) in zip(
            contexts, self._lengths, pairwise([0, *accumulate(counts)]), strict=True
        ):
            query, mixed, read = queries[begin:end], out[begin:end], kept(context.keepers)
            for kv_head, (first, last) in enumerate(pairwise(attention.group_starts)):
                key, value = attention.cache.vectors(context.slots[read], kv_head).unbind(1)  # [context, dim]
                step = max(1, _MAX_SCORES // ((last - first) * len(context.slots)))
                for rows in (slice(start, start + step) for start in range(0, len(query), step)):
                    own = slice(length - len(query) + rows.start, length - len(query) + rows.stop)
                    distance, is_seen = (each[:, None, read] for each in context.seen_by(own, attention))
                    scores = query[rows, first:last] @ key.T * attention.scale
                    if attention.soft_cap:
                        scores = FUNCTIONS["soft_cap"](scores, attention.soft_cap)
                    scores -= slopes[first:last, None] * distance
                    mixed[rows, first:last] = scores.masked_fill_(~is_seen, -torch.inf).softmax(-1) @ value
                    if log_masses is not None:
                        log_masses[begin:end][rows, first:last] = scores.logsumexp(-1)
                        mixed[rows, first:last].masked_fill_(~is_seen.any(-1, keepdim=True), 0)
                    elif attention.sinks:
                        mixed[rows, first:last] *= (scores.logsumexp(-1) - sinks[first:last]).sigmoid()[..., None]
        return out.flatten(1)

    def _rotate(self, heads: Tensor, norm: Norm | None, rotary: Rotary, tokens: Tensor | slice) -> Tensor:
        heads = heads.clone() if norm is None else self.norm(heads, norm)
        pairs, frequencies = len(rotary.frequencies), heads.new_tensor(rotary.frequencies)
        if rotary.long_frequencies:
            is_long = self._sequence_lengths[tokens, None, None] > rotary.short_length
            frequencies = torch.where(is_long, heads.new_tensor(rotary.long_frequencies), frequencies)
        positions = self._positions[:, None]
        if rotary.axes:
            coordinates = np.concatenate([chunk.all_coordinates() for chunk in self._chunks])
            positions = torch.from_numpy(coordinates[:, rotary.axes]).to(heads.device)
        angles = positions[tokens, None].float() * frequencies
        cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
        if rotary.interleaved:
            first, second = heads[..., : 2 * pairs : 2], heads[..., 1 : 2 * pairs : 2]
        else:
            first, second = heads[..., :pairs], heads[..., pairs : 2 * pairs]
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
        return heads

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return convolve(self._chunks, x, convolution)

    def attend_latent(
        self, queries: Tensor, latent: Tensor, key: Tensor, attention: LatentAttention, selection: Tensor | None = None
    ) -> Tensor:
        return self._latent().attend(queries, latent, key, attention, selection)

    def select(self, queries: Tensor, key: Tensor, weights: Tensor, indexer: Indexer) -> Tensor:
        return self._latent().select(queries, key, weights, indexer)

    def _latent(self) -> LatentOperations:
        def rotate(heads: Tensor, rotary: Rotary) -> Tensor:
            return self._rotate(heads, None, rotary, slice(None))

        return LatentOperations(self._contexts, self._lengths, self._spread, rotate, self.reduce)

    def recur(self, qkv: Tensor, steps: Tensor, recurrence: Recurrence) -> Tensor:
        return recur(self._chunks, qkv, steps, recurrence)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)
        if norm.weight is not None:
            x = x * torch.as_tensor(norm.weight, device=x.device)
        return x if norm.bias is None else x + torch.as_tensor(norm.bias, device=x.device)

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        if not norm.groups:
            return x
        sums = torch.stack([self.columns(x, group.counted).square().sum(-1) for group in norm.groups], -1)
        sums, out = self.reduce(sums) if norm.is_split else sums, x.clone()
        for group, total in zip(norm.groups, sums.split(1, -1), strict=True):
            out[:, group.columns.start : group.columns.stop] *= torch.rsqrt(total / group.size + norm.epsilon)
        out[:, : len(norm.weight)] *= torch.as_tensor(norm.weight, device=x.device)
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def multiply(self, x: Tensor, gate: Tensor, activation: Activation | None = None) -> Tensor:
        return x * (FUNCTIONS[activation.function](gate, *activation.parameters) if activation else gate)

    def columns(self, x: Tensor, kept: range) -> Tensor:
        return x[:, kept.start : kept.stop].clone()

    def join(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], -1)

    def reduce(self, partial: Tensor) -> Tensor:
        on_host = partial.cpu().contiguous()
        self._group.all_reduce(on_host.view(-1).numpy())
        return on_host.to(partial.device)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._wanted]

    def capture(self, x: Tensor) -> None:
        if self._capturing:
            outputs = self.keep_outputs(x) if len(x) == len(self._ids) else x
            self.captured.append(outputs.cpu().numpy().copy())

    def share(self, x: Tensor) -> None:
        self.shared.append(x.cpu().numpy().copy())
