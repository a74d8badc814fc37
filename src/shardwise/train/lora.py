"""LoRA on a module that is split. Its matrices are sharded like the weights that they adapt."""

import dataclasses
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.autoshard.modules.frozen_weight import frozen_weights, thaw
from shardwise.checkpoint.adapters.settings import LoraSettings
from shardwise.checkpoint.names import some_of
from shardwise.errors import InvalidArgument, check_keywords, check_number
from shardwise.global_tensor import as_local
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.slicing import take
from shardwise.nn.mesh_hooks import refuse_saving
from shardwise.nn.mesh_state import MeshState, mesh_state_of
from shardwise.sharding.regions import Split, join, owner_of
from shardwise.tensors.module_tree import is_conv1d, is_transformers, named_tensors
from shardwise.train.boxes import check_shapes, global_shape

M = TypeVar("M", bound=nn.Module)
_APPLIED = [each.name for each in dataclasses.fields(LoraSettings) if each.name != "ensure_weight_tying"]
_KEYWORDS = [*_APPLIED, "lora_dropout", "task_type"]
_FIXED = {"bias": "none", "lora_bias": False, "init_lora_weights": True, "ensure_weight_tying": False}
_HEADS_BY_TASK = {
    "SEQ_CLS": ["classifier", "score"],
    "TOKEN_CLS": ["classifier", "score"],
    "QUESTION_ANS": ["qa_outputs"],
}
_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
}


@dataclass(frozen=True)
class Lora:
    config: dict[str, Any]  # adapter_config.json
    names: list[str]  # of the tensors that the adapter holds


@as_local()
def add_lora(model: M, config: Any = None, **settings: Any) -> M:
    """Freezes the model, and adds trainable LoRA matrices to its linear layers. Call it before `prepare`.

    Args:
        model: A model from `shardwise.load` or `shardwise.parallelize` with `mesh=`.
        config: A `peft.LoraConfig`.
        **settings: `LoraConfig`'s keywords, in place of `config`: `r`, `lora_alpha`, `lora_dropout`, `target_modules`,
            `modules_to_save`, `use_rslora`, and those that choose layers or their LoRA ranks.

    Returns:
        The same model, changed in place.
    """
    state = mesh_state_of(model)
    if state.plan is None or state.replicas or state.lora:
        raise InvalidArgument("add_lora is called once, before prepare, on a model from load or parallelize.")
    check_shapes(model, state)
    given = _read(model, config, settings)
    dropout = check_number("lora_dropout", given.get("lora_dropout") or 0, 0, 1)
    chosen = LoraSettings.read(given, "that was asked for")
    chosen = dataclasses.replace(chosen, modules_to_save=_whole_modules(model, state, chosen, given["task_type"]))
    targets = _targets(model, chosen)
    scales = {path: chosen.scale(path) for path in targets}
    own_copies = [name for name, _ in named_tensors(model) if chosen.has_own_copy(owner_of(name))]
    copies = list(dict.fromkeys(name for each in state.mesh.pp_group.gather_objects(own_copies) for name in each))
    for name, weight in state.plan.weights.items():
        if weight.tied_to and (name in copies or weight.tied_to in copies):
            raise InvalidArgument(f"modules_to_save cannot take {name} or {weight.tied_to}, since they are tied.")

    seed = state.mesh.world.broadcast_object(int(torch.randint(1 << 32, (), device="cpu")))
    for name in [each.weight_name for each in frozen_weights(model) if each.weight_name in copies]:
        state.correct_gradient(name, thaw(model, name))
        state.make_all_global(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in copies)
    for path in (each for each in targets if state.mesh.pp_rank in state.stages_of(join(each, "weight"))):
        _adapt(model.get_submodule(path), path, state, chosen.rank(path), scales[path], dropout, seed)
    saved = {name: value for name, value in dataclasses.asdict(chosen).items() if name in _APPLIED and value != []}
    saved |= {"peft_type": "LORA", "task_type": given["task_type"], "lora_dropout": dropout, "bias": "none"}
    saved |= {"base_model_name_or_path": getattr(getattr(model, "config", None), "name_or_path", None) or None}
    saved["fan_in_fan_out"] = all(_input_axis(model.get_submodule(path)) == 0 for path in targets)
    if not chosen.names_its_targets:
        saved["target_modules"] = targets
    state.lora = Lora(saved, [*(f"{path}.lora_{part}.weight" for path in targets for part in "AB"), *copies])
    refuse_saving(model)
    return model


def check_adapter_is_all(model: nn.Module, state: MeshState) -> None:
    """Whatever else is trained would be missing from the saved adapter."""
    if not state.lora:
        return
    saved = set(state.lora.names)
    if lost := [name for name, each in model.named_parameters() if each.requires_grad and name not in saved]:
        raise InvalidArgument(
            f"{some_of(lost)} became trainable after add_lora, and the adapter would be saved without that. Name such "
            "modules in add_lora's modules_to_save, or leave them frozen."
        )


def _read(model: nn.Module, config: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    check_keywords(settings, _KEYWORDS)
    if config is not None and not hasattr(config, "peft_type"):
        raise InvalidArgument(f"config must be a peft.LoraConfig, not {config!r}. Give settings as keywords.")
    given = {"peft_type": "LORA", **(config.to_dict() if config else {}), **settings}
    for name, value in _FIXED.items():
        if given.get(name, value) != value:
            raise InvalidArgument(f"add_lora does not support {name}={given[name]!r}. Leave it out.")
    by_class = next((task for ending, task in _TASKS.items() if type(model).__name__.endswith(ending)), None)
    given["task_type"] = given.get("task_type") or by_class
    return {name: sorted(value) if isinstance(value, set | tuple) else value for name, value in given.items()}


def _whole_modules(model: nn.Module, state: MeshState, chosen: LoraSettings, task: str | None) -> list[str]:
    """PEFT expects a task's head in the adapter, and a new head would otherwise stay random."""

    def exists(name: str) -> bool:
        return any(f".{path}".endswith(f".{name}") for path, _ in model.named_modules())

    if isinstance(chosen.modules_to_save, str):
        raise InvalidArgument(f"modules_to_save must be a list of names, not {chosen.modules_to_save!r}.")
    for name in chosen.modules_to_save:
        if not exists(name):
            raise InvalidArgument(f"modules_to_save names {name!r}, which {type(model).__name__} lacks.")
    heads = filter(exists, _HEADS_BY_TASK.get(task or "", ()))
    named = dataclasses.replace(chosen, modules_to_save=[*chosen.modules_to_save, *heads])
    new = [owner_of(name) for name in state.untrained if owner_of(name) and not named.has_own_copy(owner_of(name))]
    return list(dict.fromkeys([*named.modules_to_save, *new]))


def _targets(model: Any, chosen: LoraSettings) -> list[str]:
    modules = {path: each for path, each in model.named_modules() if path and chosen.targets(path)}
    linears = [path for path, each in modules.items() if _input_axis(each) is not None]
    # Its forward uses that layer's weight without calling it.
    linears = [path for path in linears if not isinstance(model.get_submodule(owner_of(path)), nn.MultiheadAttention)]
    if not chosen.names_its_targets:
        head = model.get_output_embeddings() if is_transformers(model) else None
        linears = [path for path in linears if modules[path] is not head]
    elif others := [path for path in modules if path not in linears]:
        raise InvalidArgument(f"target_modules names {some_of(others)}, and add_lora adapts only linear layers.")
    if not linears:
        raise InvalidArgument(f"target_modules={chosen.target_modules!r} matches no linear layer of the model.")
    return linears


def _input_axis(module: nn.Module) -> int | None:
    return 1 if isinstance(module, nn.Linear) else 0 if is_conv1d(module) else None


def _adapt(module: Any, path: str, state: MeshState, rank: int, scale: float, dropout: float, seed: int) -> None:
    name, axis = join(path, "weight"), _input_axis(module) or 0
    shape, split = global_shape(name, module.weight, state), state.splits.get(name)
    is_row = split is not None and split.axis == axis
    generator, bound = torch.Generator().manual_seed(seed ^ zlib.crc32(path.encode())), shape[axis] ** -0.5
    a = torch.empty(rank, shape[axis], device="cpu").uniform_(-bound, bound, generator=generator)  # as PEFT starts it
    for part, values in [("lora_A", a), ("lora_B", torch.zeros(shape[1 - axis], rank))]:
        if split and is_row == (part == "lora_A"):
            own = state.splits[f"{path}.{part}.weight"] = Split("sliced", int(is_row), split.ranges)
            values = take(values, own.axis, own.ranges[state.mesh.head_group.index])
        dtype = torch.promote_types(module.weight.dtype, torch.float32)
        weight = nn.Parameter(values.to(state.device, dtype, copy=True).contiguous())
        module.add_module(part, nn.ParameterDict({"weight": weight}))
        state.holders[f"{path}.{part}.weight"] = tuple(state.stages_of(name))
        state.correct_gradient(f"{path}.{part}.weight", weight)
        state.make_global(f"{path}.{part}.weight", weight)

    @scope.inside(module)
    def add_update(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
        x = args[0].to(module.lora_A.weight.dtype)
        if dropout and module.training:
            with state.rng.drawing(is_split=is_row):
                x = functional.dropout(x, dropout)
        update = functional.linear(functional.linear(x, module.lora_A.weight) * scale, module.lora_B.weight)
        return (output + update).to(output.dtype)

    module.register_forward_hook(add_update, prepend=True)  # before a row's sum
