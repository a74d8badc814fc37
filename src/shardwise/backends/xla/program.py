"""One forward for all the devices: the ranks' graphs, merged node by node."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from shardwise.backends.graph import Graph, Node
from shardwise.backends.interface import Attention, Capacity, Norm, Projection
from shardwise.backends.xla.batch import Batch
from shardwise.backends.xla.cache import Cache, Pages
from shardwise.backends.xla.devices import RANKS, Devices
from shardwise.backends.xla.matrices import hold, hold_experts
from shardwise.backends.xla.operations import Attend, Embed, Experts, Linear, Normalize
from shardwise.tensors.dtypes import Array


class Results(NamedTuple):
    logits: jax.Array  # [sequences, the device's padded vocabulary]
    captures: list[jax.Array]  # by sequence
    shared: list[jax.Array]  # by token; one or none
    pages: list[Pages]


class Program:
    """Making it reads the weights."""

    def __init__(self, devices: Devices, graphs: Sequence[Graph], capacity: Capacity, sums_given: bool) -> None:
        """`sums_given` says that given vectors join a partial sum, so that only the first device may have them."""
        self._devices, self._capacity, self._sums_given = devices, capacity, sums_given
        [self._logits] = {graph.logits for graph in graphs}
        self._nodes = list(zip(*(graph.nodes for graph in graphs), strict=True))  # each by rank
        self.caches: list[Cache] = []
        self.given_width: int = next(node.width for node in graphs[0].nodes if node.op == "given")
        self.logits_width: int = max(node.width for node in self._nodes[self._logits])
        self.arrays, self._structure = jax.tree.flatten(list(map(self._merged, self._nodes)))

    def trace(
        self, arrays: list[jax.Array], pages: list[Pages], batch: Batch, given: jax.Array, captures: bool
    ) -> Results:
        """Within shard_map."""

        def outputs_of(x: jax.Array) -> jax.Array:
            return x if len(x) == len(batch.lasts) else jax.lax.dynamic_slice_in_dim(x, batch.lasts[0], 1)

        values, results = list[Any](), Results(given, [], [], list(pages))
        for (node, *_), operation in zip(self._nodes, jax.tree.unflatten(self._structure, arrays), strict=True):
            inputs, value = [values[index] for index in node.inputs], None
            match node.op:
                case "embed":
                    value = operation.run(batch)
                case "given":
                    value = jnp.where(jax.lax.axis_index(RANKS) == 0, given, 0) if self._sums_given else given
                case "attend":
                    [attention] = node.arguments
                    index, table = self.caches.index(attention.cache.held), attention.table
                    own = batch._replace(slots=batch.slots[table], blocks=batch.blocks[table])
                    value, results.pages[index] = operation.run(*inputs, results.pages[index], own)
                case "add":
                    value = inputs[0] + inputs[1]
                case "scale":
                    value = inputs[0] * node.arguments[0]
                case "join":
                    value = jnp.concatenate(inputs, -1)
                case "reduce":
                    value = jax.lax.psum(inputs[0], RANKS)
                case "keep_outputs":
                    value = outputs_of(*inputs)
                case "capture":
                    results.captures.extend([outputs_of(*inputs)] if captures else [])
                case "share":
                    results.shared.extend(inputs)
                case _:
                    value = operation.run(*inputs)
            values.append(value)
        return results._replace(logits=values[self._logits])

    def _merged(self, nodes: Sequence[Node]) -> object:
        """The operation, with every rank's data. None for one that has none."""
        [(op, inputs)], by_rank = {node[:2] for node in nodes}, [node.arguments for node in nodes]
        match op:
            case "embed":
                tables, firsts, [by_position, *_], [scale, *_] = zip(*by_rank, strict=True)
                bounds = [[first, first + table.outputs] for table, first in zip(tables, firsts, strict=True)]
                held_bounds = self._devices.joined(np.array(bounds, np.int32))
                return Embed(hold(self._devices, tables), held_bounds, by_position, scale)
            case "linear":
                return self._linear([projection for [projection] in by_rank])
            case "experts":
                up, down = ([[getattr(mlp, part) for mlp in own[0]] for own in by_rank] for part in ("up", "down"))
                routing = by_rank[0][1]
                return Experts(self._stacked(up), self._stacked(down), routing.chosen, routing.renormalize)
            case "norm":
                return self._norm(*by_rank[0])
            case "attend":
                return self._attend([attention for [attention] in by_rank], inputs[0])
        return None

    def _linear(self, by_rank: Sequence[Projection]) -> Linear:
        matrices, gates = ([getattr(each, part) for each in by_rank] for part in ("matrix", "gate"))
        return Linear(hold(self._devices, matrices), gates[0] and hold(self._devices, gates), by_rank[0].activation)

    def _stacked(self, by_rank: Sequence[Sequence[Projection]]) -> Linear:
        matrices, gates = ([[getattr(each, part) for each in own] for own in by_rank] for part in ("matrix", "gate"))
        gate = gates[0][0] and hold_experts(self._devices, gates)
        return Linear(hold_experts(self._devices, matrices), gate, by_rank[0][0].activation)

    def _norm(self, norm: Norm | None) -> Normalize | None:
        if norm is None:
            return None
        weight, bias = (
            None if each is None else self._devices.joined([each] * len(self._devices))
            for each in (norm.weight, norm.bias)
        )
        return Normalize(weight, bias, norm.epsilon, norm.centered)

    def _attend(self, by_rank: Sequence[Attention], qkv: int) -> Attend:
        first, groups = by_rank[0], [[range(*ends) for ends in pairwise(own.group_starts)] for own in by_rank]
        if first.cache.held is None:  # or an earlier layer of another group has it too
            kv_heads = max(own.cache.kv_heads for own in by_rank)
            self.caches.append(
                Cache(self._devices, kv_heads, first.head_dim, first.cache.dtype, self._capacity.cache_blocks)
            )
            for own_attention in by_rank:
                own_attention.cache.held = self.caches[-1]
        shape = len(by_rank), first.cache.held.kv_heads, max(len(heads) for own in groups for heads in own)
        queries, slopes = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        keys_and_values = np.zeros((shape[0], 2, shape[1]), np.int32)
        results = np.zeros((shape[0], max(own.group_starts[-1] for own in by_rank)), np.int32)
        for rank, own in enumerate(groups):
            places = self._columns(qkv, rank)[0][:: first.head_dim] // first.head_dim
            keys_and_values[rank, :, : len(own)] = places[by_rank[rank].group_starts[-1] :].reshape(2, len(own))
            for kv_head, heads in enumerate(own):
                queries[rank, kv_head, : len(heads)] = places[heads]
                slopes[rank, kv_head, : len(heads)] = by_rank[rank].slopes[heads.start : heads.stop]
                results[rank, heads] = kv_head * shape[2] + np.arange(len(heads))
        return Attend(
            queries=self._devices.joined(queries),
            keys_and_values=self._devices.joined(keys_and_values.reshape(shape[0], -1)),
            slopes=self._devices.joined(slopes) if slopes.any() else None,
            results=self._devices.joined(results),
            query_norm=self._norm(first.query_norm),
            key_norm=self._norm(first.key_norm),
            dtype=first.cache.dtype,
            **{name: getattr(first, name) for name in ("head_dim", "rotary", "scale", "soft_cap", "window")},
        )

    def _columns(self, node: int, rank: int) -> tuple[Array, int]:
        """Where a rank's own columns lie in a product, or in several that are joined; and the padded width."""
        by_rank = self._nodes[node]
        if by_rank[0].op == "linear":
            return np.arange(by_rank[rank].width), max(each.width for each in by_rank)
        (left, left_width), (right, right_width) = (self._columns(each, rank) for each in by_rank[0].inputs)
        return np.concatenate([left, left_width + right]), left_width + right_width
