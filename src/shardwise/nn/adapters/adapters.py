"""The adapters of a module on a mesh: adding and removing them, and which tensors each one has."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local
from shardwise.global_tensor.dispatch import OF_MODEL
from shardwise.nn.adapters.copies import copy_shard, place_copy
from shardwise.nn.adapters.layers import AdaptedLayer
from shardwise.nn.adapters.names import adapter_of, following_modules
from shardwise.nn.adapters.settings import inexact_setting, refusal
from shardwise.nn.adapters.stand_ins import whole_stand_ins
from shardwise.nn.mesh_hooks import refuse_copying, refuse_saving
from shardwise.nn.mesh_state import MeshState
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import replace_tensors

_WIRED = "_shardwise_wired"


class Adapters:
    """`MeshState.lora`. Every rank makes each call that changes them."""

    def __init__(self, state: MeshState, configs: dict[str, Any]) -> None:
        self._state, self.configs = state, configs  # PEFT's own dict
        self._shared: set[str] = set()  # the names of the new parameters, which start alike on all ranks
        self._saved: set[str] | None = None
        self.added: dict[str, Any] = {}  # the configs of those that are in the model
        self.loaded: set[str] = set()  # the names that files have had values for

    def add(self, adapter: str, inject: Callable[[], object]) -> None:
        """`inject` is PEFT's function that adds it. If that is refused, the model stays as it was."""
        state, config = self._state, self.configs[adapter]
        if setting := inexact_setting(config):
            raise refusal(setting)
        if state.replicas and state.mesh.dp > 1:
            raise InvalidArgument(f"With dp={state.mesh.dp}, add every adapter before prepare.")
        with (
            following_modules(state),
            self._undoing_on_error(adapter),
            _first_ranks_seed(state),
            whole_stand_ins(state) as real,
            _allowing_copies(state.model, real),
        ):
            inject()
            if getattr(config, "target_modules_to_tie", None):
                raise refusal("ensure_weight_tying for LoRA on tied layers")
            for layer in self._layers(adapter):
                layer.check(adapter)
            self._tie_copies(adapter, real)
        for path, module in state.model.named_modules():
            if isinstance(module, ModulesToSaveWrapper) and adapter in module.modules_to_save:
                self._shared.update(place_copy(module, path, adapter, state))
        for layer in self._layers(is_new=True):
            layer.wire()
        for layer in self._layers(adapter):
            self._shared.update(layer.shard(adapter))
        state.lora, self._saved = self, None
        self.added[adapter] = config
        self.register_parameters()
        refuse_saving(state.model)
        if state.mesh.world.size > 1:
            refuse_copying(state.model)

    @as_local()
    def register_parameters(self) -> None:
        """Again whenever PEFT has replaced some, as it does to cast them."""
        state = self._state
        new = [(name, each) for name, each in state.model.named_parameters() if OF_MODEL not in vars(each)]
        if new := [(name, each) for name, each in new if name in self._shared and type(each) is nn.Parameter]:
            for name, parameter in new:
                state.correct_gradient(name, parameter)
            state.make_all_global(state.model, only={each for _, each in new})

    @contextlib.contextmanager
    def removing(self) -> Iterator[None]:
        """Around PEFT's deleting an adapter, or its taking all of its layers out."""
        state, layers = self._state, self._layers_by_module()
        with following_modules(state):
            yield
        remaining = set(state.model.modules())
        for module in layers.keys() - remaining:
            layers[module].unwire()
        for table in (state.splits, state.blocks, state.holders):
            for name in [each for each in table if adapter_of(each) not in (None, *self.configs)]:
                del table[name]
        self._saved, self.added = None, {name: each for name, each in self.added.items() if name in self.configs}
        if not hasattr(state.model, "peft_config"):
            state.lora = None

    @as_local()
    def dequantize_targets(self) -> None:
        """An update cannot be merged into a quantized weight, so this rank's dequantized shard takes its place."""
        state, made = self._state, dict[Tensor, Tensor]()
        for module in self._layers_by_module():
            weight = module.get_base_layer()._parameters.get("weight")
            if weight is not None and hasattr(weight, "held"):
                made[weight] = nn.Parameter(weight.clone(memory_format=torch.contiguous_format), requires_grad=False)
        if made:
            replace_tensors(state.model, lambda _, each: made.get(each, each))
            state.make_all_global(state.model, only=(new := set(made.values())))
            for name, parameter in state.model.named_parameters():
                if parameter in new:
                    state.correct_gradient(name, parameter)

    def file_names(self, adapter: str, with_embeddings: bool | Literal["auto"] = False) -> dict[str, str]:
        """For each tensor of the adapter's file that this stage has, its name in the model."""
        model = self._state.model
        with as_local():
            marks = {name: torch.empty(1, 1, device="meta") for name in model.state_dict(keep_vars=True)}
        names = {id(mark): name for name, mark in marks.items()}
        chosen = peft.get_peft_model_state_dict(model, marks, adapter, save_embedding_layers=with_embeddings)
        own = {key: names[id(mark)] for key, mark in chosen.items()}
        if with_embeddings is not True and any(adapter_of(name) is None for name in self.loaded):
            # An adapter that came with embeddings of its own would be incomplete without them.
            own |= {key: name for key, name in self.file_names(adapter, True).items() if name in self.loaded}
        return own

    @property
    def saved_names(self) -> set[str]:
        if self._saved is None:
            self._saved = {name for adapter in self.configs for name in self.file_names(adapter).values()}
        return self._saved

    def settings(self, adapter: str) -> dict[str, Any]:
        """Its adapter_config.json."""
        plain: dict[str, Any] = json.loads(json.dumps(self.configs[adapter].to_dict(), default=sorted))
        return plain | {"inference_mode": True}

    def _layers(self, adapter: str | None = None, is_new: bool = False) -> list[AdaptedLayer]:
        layers = self._layers_by_module().items()
        if not is_new:
            return [each for module, each in layers if adapter in module.r]
        new = [(module, each) for module, each in layers if _WIRED not in vars(module)]
        for module, _ in new:
            vars(module)[_WIRED] = True
        return [each for _, each in new]

    def _layers_by_module(self) -> dict[Any, AdaptedLayer]:
        paths = {module: path for path, module in self._state.model.named_modules()}
        return {
            each: AdaptedLayer(
                each, path, join(paths[each.get_base_layer()], getattr(each, "parameter_name", "weight")), self._state
            )
            for each, path in paths.items()
            if isinstance(each, LoraLayer)
        }

    def _tie_copies(self, adapter: str, real: Mapping[Tensor, Tensor]) -> None:
        """For `ensure_weight_tying`, PEFT makes a new head, which knows nothing of the mesh."""
        model = self._state.model
        for name in getattr(self.configs[adapter], "modules_to_tie", None) or ():
            wrapper = model.get_submodule(name)
            tied, twin = wrapper.modules_to_save[adapter], copy_shard(real, wrapper.original_module, {})
            twin.bias = None
            if "weight" in twin._parameters:
                twin.weight = tied.weight
            wrapper.modules_to_save[adapter] = twin.train(tied.training)

    @contextlib.contextmanager
    def _undoing_on_error(self, adapter: str) -> Iterator[None]:
        model = self._state.model
        children = {each: dict(each._modules) for each in model.modules()}
        trained = {each: each.requires_grad for each in model.parameters()}
        try:
            yield
        except Exception:
            for module, own in children.items():
                module._modules.clear()
                module._modules.update(own)
            for module, layer in self._layers_by_module().items():
                layer.remove(adapter)
                module.r.pop(adapter, None)
            for parameter in (each for each, was in trained.items() if each.requires_grad != was):
                parameter.requires_grad_(trained[parameter])
            raise


@contextlib.contextmanager
def _first_ranks_seed(state: MeshState) -> Iterator[None]:
    """A rank that was seeded otherwise goes on from its own state afterwards."""
    own = state.rng.states()
    state.rng.set_states(first := state.mesh.world.broadcast_object(own))
    try:
        yield
    finally:
        if own != first:
            state.rng.set_states(own)


@contextlib.contextmanager
def _allowing_copies(model: nn.Module, real: Mapping[Tensor, Tensor]) -> Iterator[None]:
    former = {each: vars(each).get("__deepcopy__") for each in model.modules()}
    for module in former:
        vars(module)["__deepcopy__"] = functools.partial(copy_shard, real, module)
    try:
        yield
    finally:
        for module, method in former.items():
            vars(module).pop("__deepcopy__")
            if method:
                vars(module)["__deepcopy__"] = method
