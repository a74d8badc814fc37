"""A mixture of experts. Each expert is split by its inner width, or lies whole on one rank."""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import Any, Self

from shardwise.backends.interface import Activation, Mlp, Operations, Projection, Rows
from shardwise.combinations import LayerFeature
from shardwise.models.layers.interface import DecodeStep, FeedForwardSpec, Shard, Sizing, Work
from shardwise.models.layers.mlp import DenseMlp, MlpSpec
from shardwise.models.layers.router import Router, RouterSpec
from shardwise.models.splitter import Splitter
from shardwise.models.stacks import Stack, Stacking
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec
from shardwise.sharding.tensor_plan import TensorPlan


@dataclass(frozen=True)
class Experts:
    mlps: tuple[Mlp, ...]
    router: Router
    shared: DenseMlp | None
    shared_gate: Projection | None
    latent: tuple[Projection, ...]  # none, or those in and out

    def forward(self, ops: Operations, x: Rows, router_input: Rows = None) -> Rows:
        shared = self.shared.forward(ops, x) if self.shared else None
        if self.shared_gate:
            shared = ops.multiply(shared, ops.linear(x, self.shared_gate), Activation("sigmoid"))
        logits = self.router.logits(ops, x if router_input is None else router_input)
        x = ops.linear(x, self.latent[0]) if self.latent else x
        routed = ops.experts(x, logits, self.mlps, self.router.routing)
        routed = ops.linear(routed, self.latent[1]) if self.latent else routed  # linear, so it takes a partial sum
        return routed if shared is None else ops.add(routed, shared)


@dataclass(frozen=True)
class ExpertsSpec(FeedForwardSpec):
    name: str  # of the module that holds the experts
    mlps: tuple[MlpSpec, ...]  # alike but for their names
    router: RouterSpec
    stacking: Stacking = Stacking()  # noqa: RUF009
    shared: MlpSpec | None = None  # an expert that every token takes
    shared_gate: LinearSpec | None = None  # its one output, through a sigmoid, weighs the shared expert
    latent: tuple[int, LinearSpec, LinearSpec] | None = None  # the routed experts' width; projections in and out

    def check(self) -> None:
        self.router.check(len(self.mlps))
        for mlp in filter(None, (self.mlps[0], self.shared)):
            mlp.check()

    def split(self, splitter: Splitter) -> list[Shard]:
        count, width = len(self.mlps), self.mlps[0].inner
        if splitter.whole_experts:
            experts, inner = splitter.deal("experts", count), [range(width)] * splitter.ranks
        else:
            experts, inner = [range(count)] * splitter.ranks, splitter.deal_inner(width)
        shards: list[Shard] = [{"experts": held, "inner": run} for held, run in zip(experts, inner, strict=True)]
        self.router.split(splitter, count)
        for held in filter(None, dict.fromkeys(experts)):
            runs = [each["inner"] if each["experts"] == held else range(0) for each in shards]
            self.mlps[held.start].split_at(splitter, runs, self.latent[0] if self.latent else None)
            # The others share that expert's plans, since a model may have 75,000 of these tensors.
            names, each = self._routed_tensors, len(self._routed_tensors) // count
            names = names[held.start * each : held.stop * each]
            splitter.tensors.update(zip(names, cycle([splitter.tensors[name] for name in names[:each]])))
        if self.latent:
            self._split_latent(splitter, *self.latent)
        if self.shared_gate:
            splitter.replicate(self.shared_gate.weight, 1, splitter.hidden)
        if not self.shared:
            return shards
        shared = splitter.deal_inner(self.shared.inner)
        self.shared.split_at(splitter, shared)
        return [{**shard, "shared": run} for shard, run in zip(shards, shared, strict=True)]

    @staticmethod
    def _split_latent(splitter: Splitter, width: int, inward: LinearSpec, outward: LinearSpec) -> None:
        """Whole on every rank, which spares two all-reduces. Only the first adds the last bias."""
        splitter.replicate(inward.weight, width, splitter.hidden)
        splitter.replicate(inward.bias, width)
        splitter.replicate(outward.weight, splitter.hidden, width)
        if outward.bias:
            held = tuple((range(splitter.hidden),) * (rank == 0) for rank in range(splitter.ranks))
            splitter.tensors[outward.bias] = TensorPlan((splitter.hidden,), {0: held})

    def load(self, loader: WeightLoader, shard: Shard) -> Experts:
        return Experts(
            mlps=tuple(mlp.load(loader, shard) for mlp in self.mlps),
            router=self.router.load(loader),
            shared=self.shared.load(loader, shard) if self.shared else None,
            shared_gate=Projection(loader.matrix(self.shared_gate)) if self.shared_gate else None,
            latent=tuple(Projection(loader.matrix(each)) for each in self._latent_linears),
        )

    @cached_property
    def linears(self) -> Sequence[LinearSpec]:
        """Not the router, where rounding would change the routes."""
        mlps = (*self.mlps, self.shared) if self.shared else self.mlps
        return [*(linear for mlp in mlps for linear in mlp.linears), *self._latent_linears]

    @property
    def routed(self) -> Mapping[str, float]:
        return dict.fromkeys(self._routed_tensors, self._chosen_share)

    @property
    def stacks(self) -> Mapping[str, Stack]:
        linears, first = [mlp.linears for mlp in self.mlps], self.mlps[0]  # gate, up, down
        stacks = {}
        for module, part in {
            "gate_up_proj" if first.gate else "up_proj": slice(-1),
            "down_proj": slice(-1, None),
        }.items():
            name = f"{self.name}.{module}"
            stacks[name] = Stack([[each.weight for each in expert[part]] for expert in linears], self.stacking)
            if first.up.bias:
                biases = [[each.bias_name for each in expert[part]] for expert in linears]
                stacks[f"{name}_bias"] = Stack(biases, replace(self.stacking, transposed=False))
        return stacks

    @property
    def unrounded(self) -> Collection[str]:
        return [self.router.linear.weight, self.router.correction_bias] if self.router.correction_bias else []

    @property
    def needs(self) -> Set[LayerFeature]:
        features: dict[LayerFeature, object] = {
            "routers that are more than a softmax": not self.router.is_plain,
            "shared experts": self.shared,
            "latent experts": self.latent,
            "experts with biases": self.mlps[0].up.bias,
        }
        return {name for name, is_needed in features.items() if is_needed}

    def with_biases(self, biases: Collection[str]) -> Self:
        return replace(self, shared=self.shared and self.shared.with_biases(biases))

    def identity(self) -> dict[str, Any]:
        return self.mlps[0].identity() | self.router.identity()

    @property
    def summary(self) -> str:
        shared = f" and a shared one of {self.shared.inner}" if self.shared else ""
        return f"{len(self.mlps)} experts of {self.mlps[0].summary}{shared}"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Experts": len(shard["experts"])} | self.mlps[0].columns(shard, sizing)

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        """For each choice, the inner units and a packed copy. Then the router's logits, and the shared expert."""
        chosen = 2 * len(shard["inner"]) + sizing.hidden * sizing.experts_at_once
        shared = 2 * len(shard["shared"]) + 2 * sizing.hidden if self.shared else 0
        return self.router.routing.chosen * chosen + len(self.mlps) + shared

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        """If tokens choose their experts at random."""
        chosen = self._chosen_share
        whole = step.work_of(linear.weight for linear in self.mlps[0].linears)
        held, inner = (max(len(each[unit]) for each in shards) for unit in ("experts", "inner"))
        part = inner / self.mlps[0].inner
        touched = 1 - (1 - chosen) ** step.tokens  # the chance for each expert
        read = held * touched
        if held < len(self.mlps):  # the busiest rank has more than the mean
            read = min(held, read + math.sqrt(2 * read * (1 - touched) * math.log(len(shards))))
        return Work(read * part * whole.bytes, read * step.tokens * chosen / touched * part * whole.flops)

    @cached_property
    def _routed_tensors(self) -> list[str]:
        return [name for mlp in self.mlps for each in mlp.linears for name in (each.weight, each.bias) if name]

    @property
    def _chosen_share(self) -> float:
        return self.router.routing.chosen / len(self.mlps)

    @property
    def _latent_linears(self) -> tuple[LinearSpec, ...]:
        return self.latent[1:] if self.latent else ()
