"""The dense feed-forward, split by its inner width."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardwise.backends.interface import Mlp, Operations, Projection, Rows
from shardwise.errors import check_integer
from shardwise.models.layers.interface import FeedForwardSpec, Shard, Sizing
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import ActivationSpec, LinearSpec, with_biases
from shardwise.sharding.ranges import scaled


class DenseMlp(Mlp):
    def forward(self, ops: Operations, x: Rows) -> Rows:
        return ops.linear(ops.linear(x, self.up), self.down)


@dataclass(frozen=True)
class MlpSpec(FeedForwardSpec):
    inner: int
    activation: ActivationSpec
    up: LinearSpec
    down: LinearSpec
    gate: LinearSpec | None = None

    def check(self) -> None:
        check_integer("The config's inner size", self.inner, 1)

    def split(self, splitter: Splitter) -> list[Shard]:
        inner = splitter.deal_inner(self.inner)
        self.split_at(splitter, inner)
        return [{"inner": run} for run in inner]

    def split_at(self, splitter: Splitter, inner: Sequence[range], outer: int | None = None) -> None:
        """`inner` has each rank's units. `outer` is the width of its inputs and results, if not the hidden size."""
        outer = outer or splitter.hidden
        for name, shape in self.activation.learned:
            splitter.replicate(name, *shape)
        units = indices_of(inner)
        splitter.split_inputs(self.down, (outer, self.inner), units)
        if self.up.half is None:
            for linear in filter(None, (self.gate, self.up)):
                splitter.split_outputs(linear, (self.inner, outer), units)
        else:
            halves = tuple((run, scaled(run, 1, self.inner)) for run in inner)
            splitter.split_outputs(self.up, (2 * self.inner, outer), halves)

    def load(self, loader: WeightLoader, shard: Shard) -> DenseMlp:
        activation = loader.activation(self.activation)
        up = Projection(loader.matrix(self.up), self.gate and loader.matrix(self.gate), activation)
        return DenseMlp(up, Projection(loader.matrix(self.down)))

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return [each for each in (self.gate, self.up, self.down) if each]

    def with_biases(self, biases: Collection[str]) -> Self:
        up, *gate = with_biases(biases, *filter(None, (self.up, self.gate)))
        return replace(self, up=up, down=with_biases(biases, self.down)[0], gate=gate[0] if gate else None)

    def identity(self) -> dict[str, Any]:
        return {"activation": [self.activation.fixed.function, *self.activation.fixed.parameters]}

    @property
    def summary(self) -> str:
        return f"inner width {self.inner}"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Inner": len(shard["inner"])}

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        return 2 * len(shard["inner"])
