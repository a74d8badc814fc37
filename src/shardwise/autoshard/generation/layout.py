"""A language model on its own code, laid out on devices: its plan, its stages, and what each rank needs."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.autoshard.generation.model import OwnCodeModel
from shardwise.autoshard.protocol.generation_job import GenerationJob
from shardwise.autoshard.protocol.torch_modes import check_for_engine
from shardwise.autoshard.runner.stage import Cut
from shardwise.backends.cache_spec import CacheGroups, CacheSpec, group_layers
from shardwise.backends.cpu.weight_layout import cache_bytes_per_token
from shardwise.backends.interface import Capacity
from shardwise.backends.platform import TORCH_PROCESS_BYTES
from shardwise.combinations import Limit
from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.models.shard_plan import deal_layers
from shardwise.planning.draft_config import blaming_draft, draft_weights, read_draft_model
from shardwise.planning.layout import Layout, ModelInfo, ModelWeights, speculation_for
from shardwise.planning.measured_hosts import within_memory
from shardwise.planning.memory import CacheSize, Footprint, MemoryBudget, NotEnoughMemory
from shardwise.protocol.draft_tree import SpeculativeConfig
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Dealer
from shardwise.tensors.dtypes import STORAGE
from shardwise.tensors.module_tree import repeated_layers

_MIXER_TOKEN_COST = 0.3  # of a step: each draft token runs the mixers alone, on a copy of the state
_STATE_SHARE = 0.25  # of the memory that the weights leave
Draft = OwnCodeModel | ModelWeights


def lay_out(model: OwnCodeModel, has_weights: bool = True) -> "OwnCodeLayout":
    """On the fewest devices that hold the model and a whole context, or else on all of them."""
    available, options = model.model_config.available, model.model_config.options
    # First from the config alone, which spares a download that cannot be used.
    needs_pages = options.given(Limit.NO_PAGED_CACHE.excludes)
    for each in (OwnCodeModel(model.model_config, has_weights=False), model) if needs_pages else ():
        if not each.route.is_packed:
            Limit.NO_PAGED_CACHE.check(needs_pages, route=f"transformers' code with {each.route}")
    draft = read_own_draft(model, has_weights)
    for devices in available.choices[:-1]:
        with contextlib.suppress(NotEnoughMemory):
            model.planner.check_room_for_weights(devices, available)  # spares a probe
            layout = OwnCodeLayout(model, devices, available.options_on(devices, options), draft)
            if layout.fit_cache(available.free_memory).context == layout.context:
                return layout.adapt_to(available)
    devices = available.choices[-1]
    layout = within_memory(available, devices, options, lambda each: OwnCodeLayout(model, devices, each, draft))
    return layout.adapt_to(available)


def read_own_draft(model: OwnCodeModel, has_weights: bool) -> Draft | None:
    if (config := read_draft_model(model.model_config)) is None:
        return None
    with blaming_draft(config):
        if config.is_optimized_causal_lm:
            return draft_weights(config, config.read_catalog()) if has_weights else config.expected_weights()
        draft, context = OwnCodeModel(config, has_weights), model.model_config.options.max_context or model.context
        if not draft.route.is_packed:
            raise InvalidArgument(f"It runs on transformers' code with {draft.route}.")
        if (draft.limit or math.inf) < context:
            raise InvalidArgument(f"Its positions end at {draft.limit}. Give at most that as max_context.")
        return draft


class OwnCodeLayout(MemoryBudget):
    def __init__(
        self, model: OwnCodeModel, devices: list[str], options: Options, draft: Draft | None, is_draft: bool = False
    ) -> None:
        self.model, self.route = model, model.route
        machines = () if is_draft else model.model_config.available.machines
        super().__init__(model.dtype, devices, options, model.context, model.limit, machines)
        self.platform.check_formats(each.kind for each in model.skeleton.quantized.values())
        (tp, pp, _), shares = self.grid, self.shares
        self._shares, self.plan = shares[:tp], model.planner.plan(tp, shares[:tp])  # one plan serves every stage
        self.cuts = self._cuts([sum(shares[stage * tp : (stage + 1) * tp]) for stage in range(pp)])
        self._check_rounding()
        of_draft = replace(options, cache_split="heads").for_draft(devices)
        self.draft_source = draft
        self.draft: OwnCodeLayout | Layout | None = None
        if isinstance(draft, OwnCodeModel):
            self.draft = OwnCodeLayout(draft, *of_draft, None, is_draft=True)
        elif draft:
            self.draft = Layout(draft, *of_draft, is_draft=True)
        self._most_running = self._sequences_that_fit()
        self._process = Footprint(0, max(self._process.working, TORCH_PROCESS_BYTES), 0)
        self._complete(bool(self.route.mixers), is_draft)

    def job(self, capacity: Capacity) -> GenerationJob:
        """Of the whole model. A stage's has its `cut`."""
        model, route = self.model, self.route
        head = self.plan.splits.get(f"{route.head}.weight")
        vocab_ranges = Dealer(self._shares).deal(route.vocabulary)
        if head and head.style == "gathered" and route.ends_with_head:
            vocab_ranges = [own for [own] in head.ranges]
        own = replace(capacity, paged=route.is_packed, most_running=self._most_running)
        draft = self.draft.job(capacity) if self.draft else None
        return GenerationJob(
            *(model.skeleton.pickled(), self.plan, route, Cut(), vocab_ranges, self.dtype, self.kv_dtype, own),
            takes_images=isinstance(model.images, ImageProcessor),
            short_length=model.short_length,
            speculation=self._speculation(),
            draft=draft,
        )

    def info(self, cache: CacheSize) -> ModelInfo:
        model, machines = self.model, self.model.model_config.available.machines
        return ModelInfo(
            self.devices,
            self.dtype,
            self.platform.name,
            self.route.vocabulary,
            list(repeated_layers(model.skeleton.module)),
            self.parameters,
            self.context,
            cache.context,
            model.images,
            hosts=[machine.name for machine in machines for _ in machine.ranks],
            check_caller=partial(check_for_engine, model.skeleton.code),
            route=f"transformers' code, with {self.route}",
            reuses_prefixes=self.route.is_packed,
            decoder_start=self.route.decoder_start,
        )

    def _own_parameters(self) -> int:
        return sum(self._plan_of(cut).parameters_read for cut in self.cuts)

    def _own_footprints(self) -> list[Footprint]:
        return [self._footprint(cut, rank) for cut in self.cuts for rank in range(self.grid.tp)]

    def _cuts(self, shares: Sequence[float]) -> list[Cut]:
        layers, module = self.route.layers, self.model.skeleton.module
        if len(shares) == 1:
            return [Cut()]
        if len(layers) < len(shares):
            raise InvalidArgument(
                f"pp is {len(shares)}, but only {len(layers)} layers run once each. Use fewer stages."
            )
        sizes = [sum(each.numel() for each in module.get_submodule(layer.module).parameters()) for layer in layers]
        sizes[-1] += module.get_submodule(self.route.head).weight.numel() if self.route.head else 0
        return self.model.check.cuts(deal_layers(sizes, shares))

    def _sequences_that_fit(self) -> int:
        """Where each has a large state in the model's own cache, as in Mamba. 0 for any number."""
        state = 4 * self.route.cache_items_per_sequence * (not self.route.is_packed)
        free = min(free for free, _ in self.model.model_config.free_memory.values())
        room = int(_STATE_SHARE * (free - max(self.plan.bytes_per_rank) * self._memories.count(self._memories[0])))
        return max(1, room // (state * self.grid.dp)) if state * self.step.outputs * self.grid.dp > max(room, 0) else 0

    def _check_rounding(self) -> None:
        """At a near tie, hosts that round differently could choose different experts."""
        available, tp = self.model.model_config.available, self.grid.tp
        has_experts = any("expert" in name or "moe" in name for name in self.plan.weights)
        if has_experts and available.splits_a_stage(tp) and not available.rounds_alike(self.platform.name, tp):
            raise InvalidArgument(
                "On transformers' code, a mixture of experts cannot be sharded across hosts with different processors. "
                "Give each host a pipeline stage of its own, with pp."
            )

    def _cache_groups(self) -> CacheGroups:
        attention = self.route.attention
        if len({each.head_dim for each in attention}) != 1:
            return CacheGroups()
        reaches = {
            i: CacheSpec(each.window).reach(self._options.sparsity, self.context) for i, each in enumerate(attention)
        }
        numbers = [cut.own(each.module for each in attention) for cut in self.cuts]
        return group_layers(reaches, [range(min(own), max(own) + 1) for own in numbers if own])

    def _speculation(self) -> SpeculativeConfig | None:
        if self._options.draft is None:
            return None
        token_cost = self.platform.token_cost(self.devices) + _MIXER_TOKEN_COST * bool(self.route.mixers)
        if self.draft is None:
            return speculation_for(self._options, "ngram", 0, token_cost)
        share = sum(each.weights for each in self.draft.replica_footprints()) / sum(self.plan.bytes_per_rank)
        return speculation_for(self._options, "model", share, token_cost)

    def _plan_of(self, cut: Cut) -> ModulePlan:
        withheld = cut.withheld(self.model.skeleton.module)
        return replace(
            self.plan, weights={name: each for name, each in self.plan.weights.items() if name not in withheld}
        )

    def _footprint(self, cut: Cut, rank: int) -> Footprint:
        route, groups, plan = self.route, self.cache_groups, self._plan_of(cut)
        item_bytes = 4 if "cpu" in self.devices else STORAGE[self.dtype].itemsize  # of activations
        by_layer = {
            number: cache_bytes_per_token(
                math.ceil(each.kv_heads * self._part_held(each.module, rank)), each.head_dim, self.kv_dtype
            )
            for number, each in enumerate(route.attention)
            if cut.runs(each.module)
        }
        paged = len(groups) * sum(max(by_layer[number] for number in shared) for shared in groups.buffers(by_layer))
        share = 1 if plan.has_full_width else self._shares[rank] / sum(self._shares)
        states = (
            each.state_items * self._part_held(each.module, rank) for each in route.mixers if cut.runs(each.module)
        )
        widest = max(
            (max(plan.tensor(name).local_shape(rank)) for name, each in plan.weights.items() if each.counted), default=0
        )
        tokens, outputs = self.step
        return Footprint(
            weights=plan.bytes_per_rank[rank],
            working=int(4 * self._most_running * route.cache_items_per_sequence * share)
            + 4 * (6 * tokens * widest + 3 * outputs * route.vocabulary * (not cut.later)),
            cache_per_token=paged + int(route.cache_items_per_token * item_bytes * share),
            state_per_slot=4 * math.ceil(sum(states)),
        )

    def _part_held(self, module: str, rank: int) -> float:
        """At most, of that module's heads or channels."""
        columns = [
            math.prod(self.plan.tensor(name).local_shape(rank)) / math.prod(self.plan.weights[name].shape)
            for region in self.plan.regions.values()
            for name in (region.styled("column") if not region.full_width else ())
            if name.startswith(f"{module}.")
        ]
        return max(columns, default=1)
