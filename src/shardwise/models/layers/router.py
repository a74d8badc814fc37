"""What sends each token to some of a layer's experts. Every rank holds all of it."""

from dataclasses import dataclass, replace
from typing import Any

from shardwise.backends.interface import Operations, Projection, Routing, Rows
from shardwise.errors import ShardwiseError, check_integer
from shardwise.models.splitter import Splitter
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec


@dataclass(frozen=True)
class Router:
    projection: Projection
    routing: Routing
    shares_routes: bool  # the projection is zeros on all ranks but one

    def logits(self, ops: Operations, x: Rows) -> Rows:
        logits = ops.linear(x, self.projection)
        return ops.reduce(logits) if self.shares_routes else logits


@dataclass(frozen=True)
class RouterSpec:
    linear: LinearSpec
    routing: Routing
    correction_bias: str | None = None  # the tensors for the routing's fields of these names
    expert_scales: str | None = None

    def check(self, experts: int) -> None:
        groups = check_integer("n_group", self.routing.groups, 1, experts)
        kept = check_integer("topk_group", self.routing.chosen_groups, 1, groups)
        if groups > 1 and (experts % groups or experts < 2 * groups):
            raise ShardwiseError(f"The config's {experts} experts do not make {groups} equal groups of two or more.")
        check_integer("num_experts_per_tok", self.routing.chosen, 1, experts // groups * kept)

    def split(self, splitter: Splitter, experts: int) -> None:
        splitter.replicate(self.linear.weight, experts, splitter.hidden)
        for name in (self.linear.bias, self.correction_bias, self.expert_scales):
            splitter.replicate(name, experts)

    def load(self, loader: WeightLoader) -> Router:
        # A correction bias brings the scores close together, so 16-bit weights or logits would often change the choice.
        read = loader.unrounded_matrix if self.correction_bias else loader.matrix
        matrix = loader.zeros(self.linear) if loader.shares_routes and loader.rank else read(self.linear)
        routing = replace(
            self.routing,
            correction_bias=loader.vector(self.correction_bias, rounds=False) if self.correction_bias else None,
            expert_scales=loader.vector(self.expert_scales) if self.expert_scales else None,
        )
        return Router(Projection(matrix, gives_float32=bool(self.correction_bias)), routing, loader.shares_routes)

    @property
    def is_plain(self) -> bool:
        """A softmax and nothing else, as Mixtral has."""
        return self == RouterSpec(
            LinearSpec(self.linear.weight), Routing(self.routing.chosen, renormalize=self.routing.renormalize)
        )

    def identity(self) -> dict[str, Any]:
        r = self.routing
        others = {"routing": [r.scores, r.epsilon, r.scale, r.groups, r.chosen_groups, r.weighs_inputs]}
        return {"experts": [r.chosen, r.renormalize]} | ({} if self.is_plain else others)
