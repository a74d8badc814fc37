"""A dense MLP beside a mixture of experts, each between norms of its own."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Self

from shardwise.backends.interface import Norm, Operations, Rows
from shardwise.combinations import LayerFeature
from shardwise.models.layers.experts import Experts, ExpertsSpec
from shardwise.models.layers.interface import DecodeStep, FeedForwardSpec, Shard, Sizing, Work
from shardwise.models.layers.mlp import DenseMlp, MlpSpec
from shardwise.models.splitter import Splitter
from shardwise.models.stacks import Stack
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, NormSpec


@dataclass(frozen=True)
class MlpAndExperts:
    mlp: DenseMlp
    experts: Experts
    router_norm: Norm
    experts_norm: Norm
    output_norms: tuple[Norm, ...]

    def total(self, ops: Operations, x: Rows, normed: Rows) -> Rows:
        dense = ops.norm(ops.reduce(self.mlp.forward(ops, normed)), self.output_norms[0])
        routed = self.experts.forward(ops, ops.norm(x, self.experts_norm), ops.norm(x, self.router_norm))
        return ops.add(dense, ops.norm(ops.reduce(routed), self.output_norms[1]))


@dataclass(frozen=True)
class MlpAndExpertsSpec(FeedForwardSpec):
    mlp: MlpSpec  # which takes the layer's norm
    experts: ExpertsSpec
    router_norm: NormSpec  # its result is divided by sqrt(hidden)
    experts_norm: NormSpec
    output_norms: tuple[NormSpec, ...]  # the MLP's, and the experts'

    def check(self) -> None:
        self.mlp.check()
        self.experts.check()

    def split(self, splitter: Splitter) -> list[Shard]:
        splitter.replicate_norms(splitter.hidden, self.router_norm, self.experts_norm, *self.output_norms)
        shards = zip(self.mlp.split(splitter), self.experts.split(splitter), strict=True)
        return [{**routed, "dense": dense["inner"]} for dense, routed in shards]

    def load(self, loader: WeightLoader, shard: Shard) -> MlpAndExperts:
        router_norm = loader.norm(self.router_norm)
        assert router_norm.weight is not None
        return MlpAndExperts(
            mlp=self.mlp.load(loader, _dense(shard)),
            experts=self.experts.load(loader, shard),
            router_norm=replace(router_norm, weight=router_norm.weight * len(router_norm.weight) ** -0.5),
            experts_norm=loader.norm(self.experts_norm),
            output_norms=tuple(map(loader.norm, self.output_norms)),
        )

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return [*self.mlp.linears, *self.experts.linears]

    @property
    def routed(self) -> Mapping[str, float]:
        return self.experts.routed

    @property
    def stacks(self) -> Mapping[str, Stack]:
        return self.experts.stacks

    @property
    def needs(self) -> Set[LayerFeature]:
        return {"an MLP beside experts", *self.experts.needs}

    def with_biases(self, biases: Collection[str]) -> Self:
        return replace(self, mlp=self.mlp.with_biases(biases))

    def identity(self) -> dict[str, Any]:
        return self.experts.identity()

    @property
    def summary(self) -> str:
        return f"{self.experts.summary}, and an MLP of {self.mlp.summary}"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return self.experts.columns(shard, sizing) | {"MLP": len(shard["dense"])}

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        own = 3 * sizing.hidden
        return own + self.mlp.activations(_dense(shard), sizing) + self.experts.activations(shard, sizing)

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        return self.experts.work(shards, sizing, step)

    def all_reduces(self, sizing: Sizing) -> list[int]:
        return [sizing.hidden, *self.experts.all_reduces(sizing)]


def _dense(shard: Shard) -> Shard:
    return {"inner": shard["dense"]}
