"""Gated delta net. Its value heads are the heads of a recurrence, and its key heads the groups."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from shardwise.backends.interface import Activation, Convolution, GroupNorm, Operations, Projection, Recurrence, Rows
from shardwise.models.layers.group_norm import head_norm
from shardwise.models.layers.head_groups import groups_of
from shardwise.models.layers.interface import Shard
from shardwise.models.layers.recurrence import RecurrenceSpec
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, with_biases
from shardwise.sharding.ranges import Ranges, scaled


@dataclass(frozen=True)
class DeltaNet:
    qkvz: tuple[Projection, ...]  # one, unless they are quantized in different ways
    ba: tuple[Projection, ...]
    convolution: Convolution
    recurrence: Recurrence
    norm: GroupNorm
    output: Projection

    def mix(self, ops: Operations, x: Rows) -> Rows:
        qkvz, ba = ops.linears(x, self.qkvz), ops.linears(x, self.ba)
        mixed = ops.recur(ops.convolve(qkvz, self.convolution), ba, self.recurrence)
        gate = ops.columns(qkvz, self.recurrence.gate_columns)
        return ops.multiply(ops.group_norm(mixed, self.norm), gate, Activation("silu"))


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrenceSpec):
    # Each is two linears (qkv and z; b and a), or one in which the rows of each key head lie together.
    qkvz: tuple[LinearSpec, ...]  # z is the gate of the result
    ba: tuple[LinearSpec, ...]  # b gives the strength of an update, and a the time step

    def split(self, splitter: Splitter) -> list[Shard]:
        heads, hidden, channels = self._split_heads(splitter), splitter.hidden, self.convolution.channels
        splitter.replicate_norms(self.value_dim, self.norm)
        if len(self.qkvz) == 1:
            qkvz = tuple(self._interleaved(run, self.key_dim, self.value_dim) for run in heads)
            splitter.split_outputs(self.qkvz[0], (channels + self._width, hidden), qkvz)
            ba = tuple(self._interleaved(run, 0, 1) for run in heads)
            splitter.split_outputs(self.ba[0], (2 * self.heads, hidden), ba)
        else:
            splitter.split_outputs(self.qkvz[0], (channels, hidden), tuple(map(self._channels, heads)))
            splitter.split_outputs(self.qkvz[1], (self._width, hidden), indices_of(heads, self.value_dim))
            for linear in self.ba:
                splitter.split_outputs(linear, (self.heads, hidden), indices_of(heads))
        return [{"heads": run} for run in heads]

    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> DeltaNet:
        return DeltaNet(
            tuple(map(Projection, loader.fused_matrices(self.qkvz))),
            tuple(map(Projection, loader.fused_matrices(self.ba))),
            *self._load_recurrence(loader, shard["heads"], layer),
            head_norm(loader.norm(self.norm), len(shard["heads"]), self.value_dim),
            Projection(loader.matrix(self.output)),
        )

    @property
    def linears(self) -> Sequence[LinearSpec]:
        """Not b and a, which are tiny, and whose errors would compound in the state."""
        return (*self.qkvz, self.output)

    def with_biases(self, biases: Collection[str]) -> Self:
        qkvz, ba, [output] = (with_biases(biases, *each) for each in (self.qkvz, self.ba, [self.output]))
        return replace(self, qkvz=qkvz, ba=ba, output=output)

    @property
    def summary(self) -> str:
        return f"gated delta net of {self.heads} heads"

    def _interleaved(self, heads: range, by_group: int, by_head: int) -> Ranges:
        """These heads' rows, part by part, where each group has two parts of its own and then two of its heads'."""
        size, groups = self._group_size, groups_of(heads, self._group_size)
        stride = 2 * (by_group + size * by_head)
        parts = (range(1), range(1, 2)) if by_group else ()
        rows = [scaled(part, by_group, group * stride) for part in parts for group in groups]
        for first in (2 * by_group, 2 * by_group + size * by_head):
            for group in groups:
                own = range(max(0, heads.start - group * size), min(size, heads.stop - group * size))
                rows.append(scaled(own, by_head, group * stride + first))
        return tuple(rows) or (range(0),)
