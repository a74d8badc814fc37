"""A mixture of experts with a softmax router. Each expert is split by its inner width, or lies whole on one rank."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise.backends.interface import Mlp, Operations, Projection, Rows
from shardwise.models.layers.interface import DecodeStep, FeedForwardSpec, Shard, Sizing, Work
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.splitter import Splitter
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec


@dataclass(frozen=True)
class Experts:
    mlps: tuple[Mlp, ...]
    router: Projection
    per_token: int
    renormalize: bool
    shares_routes: bool  # the router is zeros on all ranks but one

    def forward(self, ops: Operations, x: Rows) -> Rows:
        scores = ops.linear(x, self.router)
        scores = ops.reduce(scores) if self.shares_routes else scores
        return ops.experts(x, scores, self.mlps, self.per_token, self.renormalize)


@dataclass(frozen=True)
class ExpertsSpec(FeedForwardSpec):
    name: str  # of the module that holds the experts
    mlps: tuple[MlpSpec, ...]  # alike but for their names
    router: LinearSpec
    per_token: int
    renormalize: bool = True

    def check(self) -> None:
        self.mlps[0].check()

    def split(self, splitter: Splitter) -> list[Shard]:
        count, width = len(self.mlps), self.mlps[0].inner
        if splitter.whole_experts:
            experts, inner = splitter.deal("experts", count), [range(width)] * splitter.ranks
        else:
            experts, inner = [range(count)] * splitter.ranks, splitter.deal_inner(width)
        shards: list[Shard] = [{"experts": held, "inner": run} for held, run in zip(experts, inner, strict=True)]
        splitter.replicate(self.router.weight, count, splitter.hidden)
        for index, mlp in enumerate(self.mlps):
            mlp.split_at(splitter, [each["inner"] if index in each["experts"] else range(0) for each in shards])
        return shards

    def load(self, loader: WeightLoader, shard: Shard) -> Experts:
        mlps = tuple(mlp.load(loader, shard) for mlp in self.mlps)
        router = loader.zeros(self.router) if loader.shares_routes and loader.rank else loader.matrix(self.router)
        return Experts(mlps, Projection(router), self.per_token, self.renormalize, loader.shares_routes)

    @property
    def linears(self) -> Sequence[LinearSpec]:
        """Not the router, where rounding would change the routes."""
        return [linear for mlp in self.mlps for linear in mlp.linears]

    @property
    def routed(self) -> Mapping[str, float]:
        return dict.fromkeys((linear.weight for linear in self.linears), self.per_token / len(self.mlps))

    @property
    def stacks(self) -> Mapping[str, Sequence[Sequence[str]]]:
        names = [[linear.weight for linear in mlp.linears] for mlp in self.mlps]  # gate, up, down
        return {
            f"{self.name}.gate_up_proj": [each[:-1] for each in names],
            f"{self.name}.down_proj": [each[-1:] for each in names],
        }

    def identity(self) -> dict[str, Any]:
        return self.mlps[0].identity() | {"experts": [self.per_token, self.renormalize]}

    @property
    def summary(self) -> str:
        return f"{len(self.mlps)} experts of {self.mlps[0].summary}"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Experts": len(shard["experts"])} | self.mlps[0].columns(shard, sizing)

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        together = self.per_token * (sizing.hidden + len(shard["inner"])) if sizing.experts_at_once else 0
        return self.mlps[0].activations(shard, sizing) + together

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        """If tokens choose their experts at random."""
        chosen = self.per_token / len(self.mlps)
        whole = step.work_of(linear.weight for linear in self.mlps[0].linears)
        held, inner = (max(len(each[unit]) for each in shards) for unit in ("experts", "inner"))
        part = inner / self.mlps[0].inner
        touched = 1 - (1 - chosen) ** step.tokens  # the chance for each expert
        read = held * touched
        if held < len(self.mlps):  # the busiest rank has more than the mean
            read = min(held, read + math.sqrt(2 * read * (1 - touched) * math.log(len(shards))))
        return Work(read * part * whole.bytes, read * step.tokens * chosen / touched * part * whole.flops)
