"""Building a transformers model from its config, with no memory for its weights."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, initialization
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.quantization.methods.registry import reader_for
from shardwise.tensors.module_tree import like, replace_tensors, set_config_dtype


def build_skeleton(source: ModelSource, config: Any, model_class: Any, dtype: str) -> Any:
    """Whatever a checkpoint would hold is on the meta device. The other buffers have their values."""
    reader_for(config)  # refuses an unknown method
    builder = _choose_class(source, config, model_class)
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # the model's code sees ordinary weights
    config.name_or_path = source.name
    set_config_dtype(config, getattr(torch, dtype))
    is_custom = not builder.__module__.startswith("transformers.")
    with explained(f"{builder.__name__} cannot be built from the config of {source.name}"), _weightless(is_custom):
        if issubclass(builder, PreTrainedModel):
            model = builder._from_config(config, dtype=config.dtype)
        else:
            model = builder.from_config(config, dtype=config.dtype, trust_remote_code=False)
    _finish(model, config.dtype)
    return model.eval()


def read_generation_config(model: Any, source: ModelSource) -> None:
    if model.can_generate():
        with explained(f"The generation settings of {source.name} are not valid"):
            if (settings := source.read_json("generation_config.json")) is not None:
                model.generation_config = GenerationConfig.from_dict(settings)
            else:  # older models keep these in their config
                stated = vars(GenerationConfig()).keys() & (settings := source.read_json("config.json") or {}).keys()
                model.generation_config.update(**{key: settings[key] for key in stated if "token_id" not in key})


def initialize(model: Any, names: list[str]) -> None:
    """Gives these tensors the values that transformers would start them with, from a fixed seed."""
    chosen = {id(model.get_parameter_or_buffer(name)) for name in names}

    def make(_name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in chosen:
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
            return tensor
        return like(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype))

    for module in replace_tensors(model, make).modules():
        module._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.initialize_weights()


def initial_buffers(skeleton: Any) -> dict[str, Tensor]:
    """What its code gives the buffers that a checkpoint holds, such as masks. Zeros may mean that it gives none."""
    if not (names := {name for name, each in skeleton.named_buffers() if each.is_meta}):
        return {}
    with _weightless(not type(skeleton).__module__.startswith("transformers.")):
        model = type(skeleton)._from_config(copy.deepcopy(skeleton.config))
    if unset := [name for name, each in model.named_buffers() if each.is_meta and name in names]:
        initialize(model, unset)
    return {name: each for name, each in model.named_buffers() if name in names and each.any()}


def _choose_class(source: ModelSource, config: Any, model_class: Any) -> Any:
    name = model_class if model_class is not None else next(iter(config.architectures or []), "AutoModel")
    if source.runs_own_code(config):
        wanted = getattr(name, "__name__", name)
        for auto, reference in config.auto_map.items():
            if auto.startswith("AutoModel") and wanted in (auto, reference.rpartition(".")[2]):
                with explained(f"The code of {source.name} cannot be loaded"):
                    return add_generation_mixin_to_remote_model(source.own_class(reference))
    found = getattr(transformers, name, None) if isinstance(name, str) else name
    if isinstance(found, type) and (issubclass(found, PreTrainedModel) or hasattr(found, "_model_mapping")):
        return found
    if model_class is None:
        raise ShardwiseError(
            f"The config of {source.name} names the class {name}, which transformers lacks. Give model_class, "
            "or trust_remote_code=True if the model brings its own code."
        )
    raise InvalidArgument(f"model_class must be a transformers model class, an Auto class or its name, not {name!r}.")


@contextlib.contextmanager
def _weightless(is_custom: bool) -> Iterator[None]:
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else like(parameter, parameter.to("meta"))

    with torch.random.fork_rng(devices=[]):
        if is_custom:  # its buffers are right only as its constructor makes them
            with nn.modules.module.register_module_parameter_registration_hook(to_meta):
                yield
        else:
            with torch.device("meta"), initialization.meta_device_safe_creation_ops():
                yield


def _finish(model: Any, dtype: torch.dtype) -> None:
    stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    initialize(model, [name for name, each in model.named_buffers() if each.is_meta and id(each) not in stored])
    wider = model._get_dtype_plan(dtype)

    def as_stored(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in stored:
            return tensor
        kept = (each for pattern, each in wider.items() if re.search(pattern.replace("*", ".*"), name))
        return like(tensor, torch.empty(tensor.shape, dtype=next(kept, tensor.dtype), device="meta"))

    replace_tensors(model, as_stored)
