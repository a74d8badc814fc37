"""One compiled program for each kind of call."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import PartitionSpec
from torch import Tensor, nn

from shardwise.autoshard.modules.capture import capturing
from shardwise.autoshard.modules.outputs import cache_fields, is_cache
from shardwise.autoshard.modules.skeleton import refuse_attentions
from shardwise.autoshard.protocol.arguments import Arguments
from shardwise.autoshard.protocol.serialization import Packer, Reference, unpack
from shardwise.autoshard.protocol.settings import SettingKey
from shardwise.autoshard.worker.xla.arrays import for_jax, from_jax, jax_dtype
from shardwise.autoshard.worker.xla.graphs import ALL_REDUCE, refusal, trace
from shardwise.autoshard.worker.xla.lowering import Bound, Lowering
from shardwise.autoshard.worker.xla.state import State
from shardwise.autoshard.worker.xla.weights import DeviceWeights
from shardwise.backends.xla.devices import RANKS, Devices
from shardwise.errors import InvalidArgument
from shardwise.nn.uniform_wiring import IndexMaps, wire_alike
from shardwise.nn.watch import users_modules
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import copy_structure, replace_tensors


@dataclass(frozen=True)
class Signature:
    """All of a call that Python can see, which is everything but its tensors' values."""

    module: str
    method: str
    arguments: bytes  # pickled, with a number in place of each tensor
    tensors: tuple[tuple[torch.Size, torch.dtype], ...]
    settings: tuple[tuple[SettingKey, bytes], ...]
    captured: tuple[str, ...] | None
    grad: bool = False  # for code that asks about it

    @staticmethod
    def of(
        module: str, method: str, arguments: Any, settings: Mapping[SettingKey, bytes], captured: Sequence[str] | None
    ) -> tuple["Signature", list[Tensor]]:
        """And the call's tensors."""
        tensors: list[Tensor] = []

        def refer(value: Any) -> Reference | None:
            if not isinstance(value, Tensor):
                return None
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                raise InvalidArgument("XLA devices take only dense tensors, not sparse, nested or quantized ones.")
            tensors.append(value)
            return "operand", len(tensors) - 1

        packed = Packer(refer=refer).pack(arguments)
        shapes = tuple((each.shape, each.dtype) for each in tensors)
        names = None if captured is None else tuple(captured)
        return Signature(module, method, packed, shapes, tuple(sorted(settings.items())), names), tensors


@dataclass
class Outcome:
    """What the traced call returned. Its tensors are stand-ins for the program's results."""

    value: Any = None
    tensors: list[Tensor] = field(default_factory=list)
    modules: dict[int, str] = field(default_factory=dict)  # the paths of those in it, by id


class Program:
    def __init__(
        self, signature: Signature, model: Any, plan: ModulePlan, weights: DeviceWeights, devices: Devices
    ) -> None:
        self._signature, self._plan, self._weights, self._devices = signature, plan, weights, devices
        method = "forward" if signature.method == "__call__" else signature.method
        self._call = join(type(model).__name__, signature.module, method)
        self.outcome = Outcome()
        inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in signature.tensors]
        with devices.busy():
            copied = copy_structure(model, share_configs=False)  # so that no call leaves anything behind
            lowering = Lowering(self._call, trace(self._call, partial(self._run, copied), [*weights.parts, *inputs]))
            self._vet(lowering)
            lowered = self._lower(lowering, inputs)
        self._bounds: list[Bound] = lowering.bounds
        self._compiled = devices.compile(self._file_name(), lowered)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One for each of the outcome's."""
        inputs = jax.device_put([for_jax(each) for each in tensors], self._devices.whole)
        results, extremes = self._compiled(*self._weights.arrays, *inputs)
        by_device = np.asarray(extremes)
        for bound, lowest, highest in zip(self._bounds, by_device.min(0)[:, 0], by_device.max(0)[:, 1], strict=True):
            bound.check(int(lowest), int(highest))
        return [from_jax(each) for each in results]

    def _run(self, model: Any, operands: list[Tensor]) -> list[Tensor]:
        signature, remaining = self._signature, iter(operands)
        tensors = {name: next(remaining) for name in self._weights.names}
        places = {site: IndexMaps(*(next(remaining) for _ in IndexMaps._fields)) for site in self._weights.sites}
        args, kwargs = unpack(signature.arguments, operand=list(remaining).__getitem__)
        replace_tensors(model, lambda name, _: tensors[name])
        modules = dict(model.named_modules())
        for region in self._plan.regions.values():
            wire_alike(modules, region, places, lambda part, *_: ALL_REDUCE(part))
        refuse_attentions(model, self._plan)
        state, module = State(model), modules[signature.module]
        method = partial(getattr, module) if signature.method == "__getattr__" else getattr(module, signature.method)
        arguments = Arguments(args, kwargs, with_containers=bool(users_modules(model)))
        with capturing(model, signature.captured or ()) as captured, torch.set_grad_enabled(signature.grad):
            result = method(*args, **kwargs)
        self._keep(arguments.added_to(result if signature.captured is None else captured), modules)
        if changed := state.changed(is_computing=bool(self.outcome.tensors)):
            raise refusal(self._call, f"it changes {changed[0]}, and a program keeps no state")
        return self.outcome.tensors

    def _keep(self, value: Any, modules: Mapping[str, nn.Module]) -> None:
        paths = {id(module): path for path, module in modules.items()}

        def refer(part: Any) -> Reference | None:
            if is_cache(part) or cache_fields(part):
                advice = "Pass use_cache=False, or set that in the model's config."
                raise refusal(self._call, "it returns a cache", advice)
            if isinstance(part, Tensor):
                self.outcome.tensors.append(part)
            elif id(part) in paths:
                self.outcome.modules[id(part)] = paths[id(part)]
            else:
                return None
            return ("kept",)

        self.outcome.value = value
        Packer(refer=refer).pack(value)

    def _vet(self, lowering: Lowering) -> None:
        for index in sorted(lowering.written):
            if index < len(self._weights.names):
                raise refusal(self._call, f"it changes {self._weights.names[index]}, and a program keeps no state")
        if lowering.returns_parts(self._weights.split):
            advice = "Remove that region from the plan."
            if self._signature.captured is not None:
                advice = "Capture the module around the region, or remove the region from the plan."
            raise refusal(self._call, "a result is from inside a split region, so each device has only a part", advice)

    def _lower(self, lowering: Lowering, inputs: list[Tensor]) -> Any:
        devices, whole, split = self._devices, PartitionSpec(), PartitionSpec(RANKS)
        operands: list[Any] = [*self._weights.arrays]
        operands += [jax.ShapeDtypeStruct(each.shape, jax_dtype(each.dtype), sharding=devices.whole) for each in inputs]
        specs = tuple(split if index in self._weights.split else whole for index in range(len(operands)))
        # `_vet` has shown that the results are the same on every device.
        on_mesh = jax.shard_map(lowering, mesh=devices.mesh, in_specs=specs, out_specs=(whole, split), check_vma=False)
        return jax.jit(on_mesh).lower(*operands)

    def _file_name(self) -> str:
        shapes = ["x".join(map(str, shape)) for shape, _ in self._signature.tensors[:4] if shape]
        digest = hashlib.sha256(repr(self._signature).encode()).hexdigest()[:8]
        return re.sub(r"[^\w.-]", "_", "-".join([self._call[-120:], *shapes, digest]))
