"""An optimizer's state under its parameters' names, whichever rank and ZeRO stage holds it."""

import copy
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import full_tensor
from shardwise.nn.adapters.names import stored_name
from shardwise.nn.mesh_state import MeshState
from shardwise.train.boxes import local
from shardwise.train.replicas import replicas_of

Tensors = dict[str, tuple[str, Tensor]]  # key -> the parameter's name, and a tensor that is laid out like it
_OF_PARAMETERS = ("params", "param_names")


class OptimizerState:
    def __init__(self, optimizer: object, model: nn.Module, state: MeshState) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InvalidArgument(f"Give the model, the optimizer and the folder. {optimizer!r} is no optimizer.")
        self._outer, self._mesh_state, self._mesh = optimizer, state, state.mesh
        self._inner: Optimizer = optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
        self._names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        if any(each not in self._names for group in optimizer.param_groups for each in group["params"]):
            raise InvalidArgument("The optimizer has parameters that are not the model's. Give the one from prepare.")
        self._own = [each for group in self._inner.param_groups for each in group["params"]]
        self._loaded: dict[int, dict[str, Any]] = {}

    def tensors(self) -> Tensors:
        return {
            _key(self._names[parameter], field): (self._names[parameter], value)
            for parameter, state in self._by_parameter()
            for field, value in state.items()
            if _is_per_weight(value, parameter)
        }

    def described(self) -> dict[str, Any]:
        """All but those tensors. Every rank makes the call."""
        own = {
            stored_name(self._names[parameter]): {
                field: value for field, value in state.items() if not _is_per_weight(value, parameter)
            }
            for parameter, state in self._by_parameter()
        }
        groups = [
            {key: value for key, value in group.items() if key not in _OF_PARAMETERS}
            for group in self._outer.param_groups
        ]
        own, groups = tree_map_only(Tensor, lambda each: local(each).cpu(), (own, groups))
        others = self._mesh.world.gather_merged(own)
        described = {"class": type(self._inner).__name__, "groups": groups, "names": self._grouped_names()}
        return described | {"others": others, "named": self._named()}

    def make_room(self, described: dict[str, Any], stored: Mapping[str, tuple[Any, torch.dtype]]) -> Tensors:
        """New tensors to read into. The optimizer is not changed yet."""
        if (saved := described["class"]) != type(self._inner).__name__:
            raise InvalidArgument(f"The checkpoint has the state of {saved}, not of {type(self._inner).__name__}.")
        if described["names"] != self._grouped_names():
            raise InvalidArgument("The checkpoint's optimizer has other parameters or groups. Make it as that run did.")
        self._check_named(described.get("named"))
        fields = {key.rpartition("/")[2] for key in stored if key.startswith("optimizer/")}
        tensors: Tensors = {}
        for index, parameter in enumerate(self._own):
            if stored_name(name := self._names[parameter]) in described["others"]:
                self._loaded[index] = copy.deepcopy(described["others"][stored_name(name)])
            for field in (field for field in fields if _key(name, field) in stored):
                self._loaded[index][field] = torch.zeros_like(parameter, dtype=stored[_key(name, field)][1])
                tensors[_key(name, field)] = name, self._loaded[index][field]
        return tensors

    def commit(self, described: dict[str, Any]) -> None:
        for optimizer in (self._outer, self._inner):
            for group, settings in zip(optimizer.param_groups, described["groups"], strict=True):
                group.update(
                    {key: value for key, value in settings.items() if key not in ("fused", "foreach", "capturable")}
                )
        named = tree_map_only(Tensor, lambda each: each.to(self._mesh_state.device), described.get("named", {}))
        self._inner.load_state_dict(self._inner.state_dict() | {"state": self._loaded | named})

    def _by_parameter(self) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(key, state) for key, state in self._inner.state.items() if isinstance(key, Tensor)]

    def _named(self) -> Any:
        """What it keeps under names of its own, as LoRA-FA does. No parameter tells its layout, so it is gathered."""
        named = {key: state for key, state in self._inner.state.items() if not isinstance(key, Tensor)}
        self._check_named(any(self._mesh.world.gather_objects(bool(named))))
        with torch._C._EnableTorchFunction():
            return tree_map_only(Tensor, lambda each: full_tensor(each).cpu(), named)

    def _check_named(self, named: object) -> None:
        state = self._mesh_state
        is_sharded = self._mesh.tp > 1 and not state.steps_on_wholes
        if named and (is_sharded or self._mesh.pp > 1 or replicas_of(state).zero):
            raise InvalidArgument(
                f"{type(self._inner).__name__} keeps its state by name and not by parameter, so on this mesh a "
                f"checkpoint cannot hold it. Use {'tp=1, ' * is_sharded}pp=1 and zero=0."
            )

    def _grouped_names(self) -> list[list[str]]:
        """Of all the stages."""
        own = [[stored_name(self._names[each]) for each in group["params"]] for group in self._outer.param_groups]
        by_stage = self._mesh.pp_group.gather_objects(own)
        return [sorted(set().union(*each)) for each in zip_longest(*by_stage, fillvalue=())]


def _key(name: str, field: str) -> str:
    return f"optimizer/{stored_name(name)}/{field}"


def _is_per_weight(value: object, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape
