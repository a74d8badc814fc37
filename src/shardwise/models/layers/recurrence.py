"""What gated delta net and Mamba-2 share: a short convolution, then a linear recurrence, split by heads."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.backends.interface import Convolution, Recurrence
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.layers.convolution import ConvolutionSpec
from shardwise.models.layers.head_groups import group_starts, groups_of
from shardwise.models.layers.interface import DecodeStep, MixerSpec, Shard, Sizing, Work
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, NormSpec, StateShape
from shardwise.sharding.ranges import Ranges, scaled, total_length
from shardwise.tensors.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class RecurrenceSpec(MixerSpec):
    heads: int
    groups: int  # of heads that share a query and a key
    key_dim: int
    value_dim: int
    convolution: ConvolutionSpec  # of the queries, keys and values
    log_rates: str  # A_log
    step_biases: str  # dt_bias
    step_limits: tuple[float, float] = (0.0, math.inf)
    norm: NormSpec
    output: LinearSpec

    def check(self) -> None:
        sizes = {"heads": self.heads, "groups": self.groups, "key size": self.key_dim, "head size": self.value_dim}
        for name, size in sizes.items():
            check_integer(f"The {name} of the config's recurrent layers", size, 1)
        if self.heads % self.groups:
            raise ShardwiseError(f"The config's {self.heads} recurrent heads do not form {self.groups} equal groups.")
        self.convolution.check()

    @property
    def unrounded(self) -> Collection[str]:
        return self.log_rates, self.step_biases

    def identity(self) -> dict[str, Any]:
        limits = [limit if math.isfinite(limit) else None for limit in self.step_limits]
        sizes = [self.heads, self.groups, self.key_dim, self.value_dim]
        return {"recurrence": [*sizes, *limits, self.norm.epsilon], "convolution": self.convolution.identity()}

    @property
    def state_shapes(self) -> Mapping[str, StateShape]:
        recurrence = StateShape((self.heads, self.key_dim, self.value_dim), 0)
        return {"convolution": self.convolution.state_shape, "recurrence": recurrence}

    def held_states(self, shard: Shard) -> Mapping[str, Ranges]:
        return {"convolution": self._channels(shard["heads"]), "recurrence": (shard["heads"],)}

    @property
    def most_ranks(self) -> int:
        return self.heads

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Recurrent\nheads": len(shard["heads"])}

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        return 2 * total_length(self._channels(shard["heads"])) + 3 * len(shard["heads"]) * self.value_dim

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        """Each state is read and written, with up to four operations on each item."""
        items = step.tokens * max(len(each["heads"]) for each in shards) * self.key_dim * self.value_dim
        return Work(2 * 4 * items, 2 * 4 * items)

    @property
    def _width(self) -> int:
        return self.heads * self.value_dim

    @property
    def _group_size(self) -> int:
        return self.heads // self.groups

    @property
    def _first_channels(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values, in the convolution."""
        return 0, self.groups * self.key_dim, 2 * self.groups * self.key_dim

    def _channels(self, heads: range) -> Ranges:
        """A rank always has its queries, then its keys, then its values."""
        *of_groups, values = self._first_channels
        shared = (scaled(groups_of(heads, self._group_size), self.key_dim, first) for first in of_groups)
        return *shared, scaled(heads, self.value_dim, values)

    def _split_heads(self, splitter: Splitter) -> list[range]:
        """Deals the heads, and splits the tensors that this class names, except for the norm."""
        heads = splitter.deal("recurrent heads", self.heads)
        self.convolution.split(splitter, tuple(map(self._channels, heads)))
        for name in (self.log_rates, self.step_biases):
            splitter.split_vector(name, self.heads, indices_of(heads))
        splitter.split_inputs(self.output, (splitter.hidden, self._width), indices_of(heads, self.value_dim))
        return heads

    def _load_recurrence(
        self, loader: WeightLoader, heads: range, layer: int, skips: Array | None = None
    ) -> tuple[Convolution, Recurrence]:
        states = loader.states[layer]
        return self.convolution.load(loader, states["convolution"].state), Recurrence(
            state=states["recurrence"].state,
            group_starts=group_starts(heads, self._group_size),
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            rates=np.exp(loader.vector(self.log_rates, rounds=False)),
            step_biases=loader.vector(self.step_biases, rounds=False),
            step_limits=self.step_limits,
            skips=skips,
        )
