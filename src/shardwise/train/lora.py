"""Adding PEFT's LoRA layers to a model in place, with defaults that suit fine-tuning."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from shardwise.checkpoint.adapters.settings import LoraSettings
from shardwise.checkpoint.names import some_of
from shardwise.errors import InvalidArgument, check_keywords, check_number
from shardwise.nn.mesh_state import MeshState, mesh_state_of
from shardwise.sharding.regions import owner_of
from shardwise.tensors.module_tree import is_conv1d, is_transformers
from shardwise.train.boxes import check_shapes

M = TypeVar("M", bound=nn.Module)
_APPLIED = [each.name for each in dataclasses.fields(LoraSettings) if each.name != "ensure_weight_tying"]
_KEYWORDS = [*_APPLIED, "lora_dropout", "use_dora", "task_type"]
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


def add_lora(model: M, config: Any = None, **settings: Any) -> M:
    """Freezes the model, and adds trainable LoRA matrices to its linear layers. Call it before `prepare`.

    For embeddings, stacked experts or several adapters, use `peft.get_peft_model` instead.

    Args:
        model: A model from `shardwise.load` or `shardwise.parallelize` with `mesh=`.
        config: A `peft.LoraConfig`.
        **settings: `LoraConfig`'s keywords, in place of `config`: `r`, `lora_alpha`, `lora_dropout`, `target_modules`,
            `modules_to_save`, `use_rslora`, `use_dora`, and those that choose layers or their LoRA ranks.

    Returns:
        The same model, changed in place.
    """
    import peft  # which takes seconds

    from shardwise.nn.adapters.peft_model import AnyLinearTuner

    state = mesh_state_of(model)
    if state.lora:
        raise InvalidArgument(
            "add_lora is called once, and this model has an adapter already, which prepare would go on training. To "
            "train a new one on top of a saved one, give that to shardwise.load as the model, which merges it."
        )
    if state.plan is None or state.replicas:
        raise InvalidArgument("add_lora is called once, before prepare, on a model from load or parallelize.")
    check_shapes(model, state)
    given = _read(model, config, settings)
    dropout = check_number("lora_dropout", given.get("lora_dropout") or 0, 0, 1)
    chosen = LoraSettings.read(given | {"use_dora": False}, "that was asked for")
    chosen = dataclasses.replace(chosen, modules_to_save=_whole_modules(model, state, chosen, given["task_type"]))
    targets = _targets(model, chosen)
    for path in targets:
        chosen.scale(path)  # which checks r and lora_alpha

    applied = {name: value for name, value in dataclasses.asdict(chosen).items() if name in _APPLIED and value != []}
    named: Any = peft.LoraConfig(
        **applied, lora_dropout=dropout, use_dora=bool(given.get("use_dora")), task_type=given["task_type"]
    )
    named.base_model_name_or_path = getattr(getattr(model, "config", None), "name_or_path", None) or None
    named.fan_in_fan_out = all(is_conv1d(model.get_submodule(path)) for path in targets)
    # By their whole paths, since PEFT would extend a name such as up_proj to the stacked experts.
    exact = dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"]) | {"target_modules": targets}
    modes = {each: each.training for each in model.modules()}
    tuner = AnyLinearTuner(model, dataclasses.replace(named, **exact), "default")
    tuner._cast_adapter_dtype("default")
    tuner.peft_config["default"] = dataclasses.replace(named, **{} if chosen.names_its_targets else exact)
    for module in modes:
        for child in (each for each in module.children() if each not in modes):
            child.train(modes[module])  # PEFT would turn dropout on in a model that is in eval mode
    return model


def check_adapter_is_all(state: MeshState) -> None:
    """Whatever else is trained would be missing from the saved adapter."""
    if not state.lora:
        return
    saved, parameters = state.lora.saved_names, state.model.named_parameters()
    if lost := [name for name, each in parameters if each.requires_grad and name not in saved]:
        raise InvalidArgument(
            f"{some_of(lost)} became trainable after LoRA was added, and the adapter would be saved without that. Name "
            "such modules in modules_to_save, or leave them frozen."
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
    linears = [path for path, each in modules.items() if isinstance(each, nn.Linear) or is_conv1d(each)]
    # Its forward uses that layer's weight without calling it.
    linears = [path for path in linears if not isinstance(model.get_submodule(owner_of(path)), nn.MultiheadAttention)]
    if not chosen.names_its_targets:
        head = model.get_output_embeddings() if is_transformers(model) else None
        routers = {
            path for path in linears if "Router" in type(modules[path]).__name__
        }  # they return their choices too
        linears = [path for path in linears if modules[path] is not head and path not in routers]
    elif others := [path for path in modules if path not in linears]:
        raise InvalidArgument(f"target_modules names {some_of(others)}, and add_lora adapts only linear layers.")
    if not linears:
        raise InvalidArgument(f"target_modules={chosen.target_modules!r} matches no linear layer of the model.")
    return linears
