"""Any module laid out on devices: its plan, and whether it fits."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from shardwise.autoshard.modules.quiet import quiet_transformers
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
from shardwise.errors import InvalidArgument
from shardwise.logger import warn
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.memory import NotEnoughMemory
from shardwise.sharding import plan_json
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import Quantization, Weight
from shardwise.sharding.sizes import format_bytes
from shardwise.system import no_garbage_collection
from shardwise.tensors.module_tree import list_weights, refuse_layer_drop

_WEIGHTS_FRACTION = 0.8  # of a GPU's free memory; activations and the cache need the rest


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
