"""The methods of PEFT's tuner and of its `PeftModel` that must know of the mesh."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import Tensor, nn

from shardwise.distributed.lockstep import barrier, on_first_rank
from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local
from shardwise.global_tensor.parameters import local_values, parameter_shard
from shardwise.nn.adapters.adapters import Adapters
from shardwise.nn.adapters.settings import refusal
from shardwise.nn.adapters.stand_ins import whole_stand_ins
from shardwise.nn.mesh_hooks import refuse_loading_adapters
from shardwise.nn.mesh_state import ATTRIBUTE, MeshState

_SAVE_TIMEOUT = 30
_PREFIX = "base_model.model."  # of the module on the mesh, in a PeftModel
_TOGGLES = ("set_adapter", "set_requires_grad", "_enable_adapter_layers")


class AnyLinearTuner(peft.LoraModel):
    """For `add_lora`, which also adapts the output projections of Mamba layers."""

    def _check_target_module_compatiblity(self, *_args: Any, **_kwargs: Any) -> None:
        pass


def adopt(wrapper: Any, inner: nn.Module) -> None:
    """`wrapper` is one of PEFT's modules, which is being made around `inner`."""
    state: MeshState = vars(inner)[ATTRIBUTE]
    if state.plan is None:
        raise refusal("a model of parallel layers", "Split an ordinary model with shardwise.parallelize.")
    if type(wrapper) in (peft.LoraModel, AnyLinearTuner) and inner is state.model:
        _adopt_tuner(wrapper, state)
    elif isinstance(wrapper, peft.PeftModel) and type(inner) is peft.LoraModel:
        wrapper.save_pretrained = functools.partial(_save_pretrained, wrapper, state)  # type: ignore[method-assign]
        note = functools.partial(_note_loaded, state)
        wrapper.register_load_state_dict_pre_hook(note)  # type: ignore[no-untyped-call]
    else:
        method = getattr(vars(wrapper).get("peft_type"), "value", type(wrapper).__name__)
        raise refusal(method, "Use a LoraConfig.")
    vars(wrapper)[ATTRIBUTE] = state


def _adopt_tuner(tuner: Any, state: MeshState) -> None:
    inject, cast = tuner.inject_adapter, tuner._cast_adapter_dtype

    @functools.wraps(inject)
    def inject_adapter(model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("low_cpu_mem_usage") or nn.ParameterList([torch.empty(0)])[0].is_meta:
            raise refusal("low_cpu_mem_usage=True", "Leave it out.")
        adapters = state.lora or Adapters(state, tuner.peft_config)
        if adapter_name in adapters.added:
            adapters.configs[adapter_name] = adapters.added[adapter_name]  # PEFT has put the new one there
            raise InvalidArgument(
                f"This model has an adapter {adapter_name!r} already. Give the new one another name, as in add_adapter."
            )
        adapters.add(adapter_name, lambda: inject(model, adapter_name, *args, **kwargs))

    @functools.wraps(cast)
    def cast_adapter(*args: Any, **kwargs: Any) -> None:
        with as_local():
            cast(*args, **kwargs)
        state.lora.register_parameters()

    def at_rest(method: Callable[..., Any]) -> Callable[..., Any]:
        """With ZeRO-2, copies stand in for the parameters between a forward pass and its backward pass."""

        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            if state.replicas:
                state.replicas.rest()
            with torch.no_grad():
                return method(*args, **kwargs)

        return run

    def removing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            with state.lora.removing():
                return method(*args, **kwargs)

        return run

    def merging(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            state.lora.dequantize_targets()
            return method(*args, **kwargs)

        return run

    tuner.merge_adapter, tuner.merge_and_unload = merging(tuner.merge_adapter), merging(tuner.merge_and_unload)
    tuner.inject_adapter, tuner._cast_adapter_dtype = inject_adapter, cast_adapter
    for name in ("_unload_and_optionally_merge", "delete_adapter"):
        setattr(tuner, name, at_rest(removing(getattr(tuner, name))))
    for name in (*_TOGGLES, "merge_adapter", "unmerge_adapter"):
        setattr(tuner, name, at_rest(getattr(tuner, name)))
    refuse_loading_adapters(state.model)


def _note_loaded(state: MeshState, _model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if state.lora:
        state.lora.loaded |= {name.removeprefix(prefix + _PREFIX) for name in state_dict}


def _save_pretrained(model: Any, state: MeshState, *args: Any, **kwargs: Any) -> None:
    """The ranks gather the adapters' tensors, and the first one has PEFT write them."""
    save, mesh = functools.partial(type(model).save_pretrained, model), state.mesh
    barrier("save_pretrained", _SAVE_TIMEOUT)
    given = inspect.signature(save).bind(*args, **kwargs)
    given.apply_defaults()
    given.arguments["is_main_process"] = True
    if state.replicas:
        state.replicas.rest()
    adapters = [each for each in given.arguments["selected_adapters"] or model.peft_config if each in model.peft_config]
    embeddings = given.arguments["save_embedding_layers"]
    names = {name for each in adapters for name in state.lora.file_names(each, embeddings).values()}
    with as_local(), torch.no_grad():
        tensors = state.model.state_dict(keep_vars=True)
        own = {name: _whole(tensors[name]) for name in sorted(names)}
    gathered = mesh.pp_group.gather_merged(own) if mesh.pp > 1 and not (mesh.tp_rank or mesh.dp_rank) else own

    def write() -> None:
        whole = {_PREFIX + name: each for name, each in gathered.items()}
        with whole_stand_ins(state):  # PEFT lists the tensors of other stages' modules too
            save(*given.args, **{"state_dict": whole} | {k: v for k, v in given.kwargs.items() if v is not None})

    on_first_rank(write)


def _whole(tensor: Tensor) -> Tensor:
    own, split = local_values(tensor).detach().clone(), parameter_shard(tensor)
    return (split.shards.gather(own) if split else own).cpu()
