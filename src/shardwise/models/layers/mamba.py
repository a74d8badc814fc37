"""Mamba-2. As a recurrence, its C is the query, its B the key and its x the value."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from shardwise.backends.interface import Activation, Convolution, GroupNorm, Operations, Projection, Recurrence, Rows
from shardwise.models.layers.group_norm import load_group_norm, split_group_norm
from shardwise.models.layers.interface import Shard, Sizing
from shardwise.models.layers.recurrence import RecurrenceSpec
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, with_biases
from shardwise.sharding.ranges import Ranges, scaled


@dataclass(frozen=True)
class Mamba:
    input: Projection  # to the queries, keys, values, gates and time steps
    convolution: Convolution
    recurrence: Recurrence
    norm: GroupNorm
    output: Projection

    def mix(self, ops: Operations, x: Rows) -> Rows:
        projected = ops.linear(x, self.input)
        mixed = ops.recur(ops.convolve(projected, self.convolution), projected, self.recurrence)
        gate = ops.columns(projected, self.recurrence.gate_columns)
        return ops.group_norm(ops.multiply(mixed, gate, Activation("silu")), self.norm)


@dataclass(frozen=True, kw_only=True)
class MambaSpec(RecurrenceSpec):
    input: LinearSpec  # its rows are the gates, the convolution's channels, and the time steps
    skips: str  # D

    def split(self, splitter: Splitter) -> list[Shard]:
        heads, first_step = self._split_heads(splitter), self._width + self.convolution.channels

        def rows(run: range) -> Ranges:
            channels = (scaled(each, 1, self._width) for each in self._channels(run))
            return *channels, scaled(run, self.value_dim), scaled(run, 1, first_step)

        splitter.split_outputs(self.input, (first_step + self.heads, splitter.hidden), tuple(map(rows, heads)))
        splitter.split_vector(self.skips, self.heads, indices_of(heads))
        split_group_norm(splitter, self.norm, self._width, [scaled(run, self.value_dim) for run in heads])
        return [{"heads": run} for run in heads]

    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> Mamba:
        return Mamba(
            Projection(loader.matrix(self.input)),
            *self._load_recurrence(loader, shard["heads"], layer, loader.vector(self.skips, rounds=False)),
            load_group_norm(loader, (self.norm, self._width // self.groups)),
            Projection(loader.matrix(self.output)),
        )

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return self.input, self.output

    @property
    def unrounded(self) -> Collection[str]:
        return *super().unrounded, self.skips

    def with_biases(self, biases: Collection[str]) -> Self:
        return replace(self, input=with_biases(biases, self.input)[0], output=with_biases(biases, self.output)[0])

    @property
    def summary(self) -> str:
        return f"Mamba-2 of {self.heads} heads"

    def all_reduces(self, sizing: Sizing) -> list[int]:
        """The norm's sum of squares. Ranks seldom cut a group where there are several."""
        return [1] * (self.groups == 1)

    @property
    def _first_channels(self) -> tuple[int, int, int]:
        return self._width + self.groups * self.key_dim, self._width, 0
