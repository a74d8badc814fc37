"""Any module laid out on devices: its skeleton, its plan, and whether it fits."""

import contextlib
import copy
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from shardwise.autoshard.modules.matrices import choose_formats, find_matrices
from shardwise.autoshard.modules.matrix_sources import has_quantized_parts, stored_format
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.modules.stage import Stages
from shardwise.autoshard.probe.cache import kept_plan, probe_key
from shardwise.autoshard.probe.calls import plain_autograd
from shardwise.autoshard.probe.given_plan import checked
from shardwise.autoshard.probe.padding import paddable, padded_plan
from shardwise.autoshard.probe.search import PlanSearch
from shardwise.autoshard.probe.stages import find_stages
from shardwise.autoshard.probe.subject import Subject
from shardwise.backends.platform import TORCH_PROCESS_BYTES, FreeMemory
from shardwise.checkpoint.names import some_of
from shardwise.config import Options
from shardwise.errors import InvalidArgument, ShardwiseError, warn
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.memory import NotEnoughMemory
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.methods import saved
from shardwise.quantization.methods.expected import expected_formats
from shardwise.sharding import plan_json
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import Quantization, Weight
from shardwise.sharding.sizes import format_bytes
from shardwise.system import no_garbage_collection
from shardwise.tensors.dtypes import MODEL_DTYPES
from shardwise.tensors.module_tree import list_weights, refuse_layer_drop
from shardwise.tensors.sources import Catalog

_WEIGHTS_FRACTION = 0.8  # of a GPU's free memory; activations and the cache need the rest


def skeleton_from_config(model_config: ModelConfig, model_class: Any, dtype: str | None = None) -> Skeleton:
    """With no sources yet. Only config.json and any adapter are fetched."""
    with no_garbage_collection():
        from shardwise.autoshard.modules.adapters import count_labels, trained_class
        from shardwise.checkpoint.meta_model import build_skeleton
    config = copy.deepcopy(model_config.config)
    adapters = [*model_config.adapters, *model_config.added_later]
    for adapter in reversed(adapters):
        model_class = model_class or trained_class(adapter)
    for labels in filter(None, map(count_labels, adapters)):
        config.num_labels = labels
    with quiet_transformers():
        dtype = model_config.available.runnable(dtype or model_config.dtype or "float32")
        module = build_skeleton(model_config.source, config, model_class, dtype)
        if model_config.adapters:  # an adapter that is trained on top of these names this as its base
            module.name_or_path = module.config.name_or_path = model_config.adapted_source.name
        return Skeleton(module, {}, _expected_formats(module, model_config))


def _expected_formats(module: nn.Module, model_config: ModelConfig) -> dict[str, Quantization]:
    config, kind = model_config.config, model_config.options.quantize
    if not (settings := getattr(config, "quantization_config", None)):
        return choose_formats(module, kind)
    if settings.get("quant_method") == saved.METHOD:  # only its tensors state their formats
        return choose_formats(module, kind or "int8")
    linears = [name for name, use in find_matrices(module).items() if use.role == "linear"]
    return choose_formats(module, kind, expected_formats(config, linears, ()))


def skeleton_for_plan(model_config: ModelConfig, model_class: Any) -> Skeleton:
    """Nothing more is fetched, but a quantized folder's files tell their formats better than its config."""
    skeleton = skeleton_from_config(model_config, model_class)
    if model_config.source.is_folder and getattr(model_config.config, "quantization_config", None):
        with contextlib.suppress(ShardwiseError):  # it may have only the config
            catalog = model_config.read_catalog()
            return with_sources(skeleton, model_config, model_class, catalog, model_class is not None)
    return skeleton


def skeleton_from_checkpoint(model_config: ModelConfig, model_class: Any, may_add_head: bool) -> Skeleton:
    skeleton, catalog = skeleton_from_config(model_config, model_class), None
    if not model_config.options.random_weights:
        is_known = model_config.dtype and not getattr(model_config.config, "quantization_config", None)
        if is_known and model_config.available.choices:  # spares a download that cannot be used
            planner = Planner(skeleton.module, skeleton.quantized, model_config.options)
            planner.check_room_for_weights(model_config.available.choices[-1], model_config.available)
        catalog = model_config.read_catalog()
    return with_sources(skeleton, model_config, model_class, catalog, may_add_head)


def with_sources(
    skeleton: Skeleton, model_config: ModelConfig, model_class: Any, catalog: Catalog | None, may_add_head: bool
) -> Skeleton:
    """With no catalog, they are random."""
    from shardwise.autoshard.modules.adapters import adapt, task_head
    from shardwise.autoshard.modules.weight_map import bind, bind_random
    from shardwise.checkpoint.meta_model import read_generation_config

    if catalog is None:
        skeleton.sources = bind_random(skeleton.module)
    else:
        stored = Counter(each.dtype for each in catalog.values() if len(each.shape) > 1 and each.dtype in MODEL_DTYPES)
        if model_config.dtype is None and stored and (dtype := stored.most_common(1)[0][0]) != "float32":
            skeleton = skeleton_from_config(model_config, model_class, dtype)
        is_other_class = type(skeleton.module).__name__ not in (model_config.config.architectures or ())
        has_new_labels = bool({"num_labels", "id2label"} & set(model_config.options.config_overrides or ()))
        catalog = catalog | task_head(skeleton.module, [*model_config.adapters, *model_config.added_later])
        skeleton.sources = bind(skeleton.module, catalog, may_add_head and is_other_class, has_new_labels)
        skeleton.untrained = [name for name, each in skeleton.module.named_parameters() if not each.is_meta]
        formats, base = _stored_formats(skeleton), skeleton.sources
        for adapter in model_config.adapters:
            skeleton.sources = adapt(skeleton.module, skeleton.sources, adapter)
        kept = {name: each for name, each in formats.items() if skeleton.sources.get(name) is base[name]}
        model_config.warn_of_dequantizing(formats.keys() - kept.keys())
        skeleton.quantized = choose_formats(skeleton.module, model_config.options.quantize, kept)
    with quiet_transformers():
        source = model_config.added_later[-1].source if model_config.added_later else model_config.adapted_source
        read_generation_config(skeleton.module, source.generation_source)
    return skeleton


def _stored_formats(skeleton: Skeleton) -> dict[str, QuantFormat]:
    uses = {name: use for name, use in find_matrices(skeleton.module).items() if name in skeleton.sources}
    found = {name: stored_format(skeleton.sources[name], use.is_transposed) for name, use in uses.items()}
    if mixed := [name for name in uses if not found[name] and has_quantized_parts(skeleton.sources[name])]:
        warn(f"The parts of {some_of(mixed)} are not quantized alike, so they are dequantized and take more memory.")
    return {name: each for name, each in found.items() if each}


@dataclass
class Planner:
    module: nn.Module
    quantized: Mapping[str, Quantization]
    options: Options
    example_inputs: Any = None
    given: ModulePlan | None = None
    trains: bool = False

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {
            name: replace(each, quantization=self.quantized.get(name))
            for name, each in list_weights(self.module).items()
        }

    @cached_property
    def subject(self) -> Subject:
        with quiet_transformers(), plain_autograd():
            return Subject(self.module, self.example_inputs, self.trains)

    def plan(self, ranks: int, shares: Sequence[float] | None = None) -> ModulePlan:
        if self.given and self.given.tp != ranks:
            raise InvalidArgument(f"The plan is for {self.given.tp} ranks, not for {ranks}.")
        if ranks == 1:
            return ModulePlan(type(self.module).__name__, 1, self.weights, {}, {})
        with no_garbage_collection(), quiet_transformers(), plain_autograd():
            shares = shares or self.options.shares_of(ranks)
            given = self.given and plan_json.write(self.given)
            key = probe_key(self.module, "plan", list(shares), given, self.example_inputs, self.trains)
            plan = kept_plan(key, partial(self._probe, shares))
            if self.options.device_platform.traces_modules:
                plan = self._for_xla(plan, key and f"{key} padded")
        return replace(plan, weights=self.weights)

    def stages(self, count: int) -> Stages:
        refuse_layer_drop(self.module, "the stages would skip different layers. Use pp=1")
        with no_garbage_collection(), quiet_transformers(), plain_autograd():
            return find_stages(self.module, self.subject, count)

    def lay_out(self, available: AvailableDevices) -> tuple[list[str], ModulePlan]:
        """On the fewest devices that hold the weights with room to work, or else on all of them."""
        roomy = {key: (int(free * _WEIGHTS_FRACTION), owner) for key, (free, owner) in available.free_memory.items()}
        for devices in available.choices[:-1]:
            with contextlib.suppress(NotEnoughMemory):
                self.check_room_for_weights(devices, replace(available, free_memory=roomy))
                plan = self._plan_on(devices, available)
                check_room(plan.bytes_per_rank * self.options.dp, devices, roomy)
                return devices, plan
        return available.choices[-1], self._plan_on(available.choices[-1], available)

    def fit(self, available: AvailableDevices) -> tuple[list[str], ModulePlan]:
        devices, plan = self.lay_out(available)
        check_room(self.as_held(plan).bytes_per_rank * self.options.dp, devices, available.free_memory)
        return devices, plan

    def as_held(self, plan: ModulePlan) -> ModulePlan:
        return padded_plan(plan) if self.options.device_platform.traces_modules else plan

    def check_room_for_weights(self, devices: list[str], available: AvailableDevices) -> None:
        """Even under a perfect plan. A cluster's hosts are checked once there is a plan."""
        if available.machines or not available.free_memory:
            return
        total = sum(each.bytes for each in self.weights.values() if not each.tied_to)
        shares = available.options_on(devices, self.options).shares_of(len(devices) // self.options.dp)
        by_rank = [int(total * share / sum(shares)) for share in shares]
        check_room(by_rank * self.options.dp, devices, available.free_memory)

    def _plan_on(self, devices: list[str], available: AvailableDevices) -> ModulePlan:
        return self.plan(len(devices) // self.options.dp, available.options_on(devices, self.options).shares)

    def _probe(self, shares: Sequence[float]) -> ModulePlan:
        return checked(self.given, self.subject) if self.given else PlanSearch(self.subject, shares).run()

    def _for_xla(self, plan: ModulePlan, key: str | None) -> ModulePlan:
        kept = kept_plan(key, lambda: paddable(plan, self.subject))
        if lost := some_of([name for name in plan.regions if name not in kept.regions]):
            warn(f"Every XLA device holds all of {lost}: they cannot be split there. Print the plan to see why.")
        return kept


def warn_if_little_is_split(plan: ModulePlan) -> None:
    if plan.tp > 1 and plan.sharded_fraction < 0.5:
        warn(
            f"Only {plan.sharded_fraction:.0%} of the matrices of {plan.model} is split, so ranks save little memory "
            "or time. Print the plan to see why."
        )


def check_room(by_rank: list[int], devices: list[str], free_memory: FreeMemory) -> None:
    for device in dict.fromkeys(devices):
        held = [size for size, own in zip(by_rank, devices, strict=True) if own == device]
        needed, (free, owner) = sum(held) + len(held) * TORCH_PROCESS_BYTES, free_memory[device]
        if needed > free:
            raise NotEnoughMemory(
                f"Not enough memory: the model needs {format_bytes(needed)} ({needed:,} bytes), of which "
                f"{format_bytes(sum(held))} are weights. {owner[0].upper()}{owner[1:]} leaves {format_bytes(free)} "
                f"({free:,} bytes) free. Free some memory, or use a 16-bit dtype, quantize='int8' or more devices.",
                device,
            )


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its warnings would be about the probe's inputs, not the user's."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
