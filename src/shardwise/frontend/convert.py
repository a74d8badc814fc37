"""Writing a checkpoint from another, or from a config. No ranks start, and no tensor is held whole."""

from dataclasses import replace
from pathlib import Path

from shardwise.checkpoint.atomic_folder import check_destination
from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.frontend.save import read_files, save_decoder
from shardwise.host import Host
from shardwise.models.loader import random_tensors
from shardwise.models.quantize import formats_of, quantized
from shardwise.models.shard_plan import plan_decoder
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.sources import adapted_source, model_source
from shardwise.tensors.dtypes import dtype_name
from shardwise.tensors.sources import TensorSource


def convert_model(model: str, folder: str, config: str | None, options: Options) -> None:
    """`config` names the model that has the config and the tokenizer, if `model` has only weights."""
    target = check_destination(folder)  # before any download
    sources = [adapted_source(each, options) for each in (model, config) if each]
    if any(Path(each.name).resolve() == target for source in sources for each in (source.whole, *source.adapters)):
        raise InvalidArgument(f"{folder} is the model's own folder, which may be its only copy. Give another.")
    if target.suffix == ".gguf":
        raise InvalidArgument(
            f"convert writes a folder of safetensors, and no GGUF file. Give another name than {folder}."
        )
    blueprint = ModelConfig(config or model, replace(options, devices="cpu"), Host())
    is_decoder = _is_decoder(blueprint)
    if options.quantize and not is_decoder:
        raise InvalidArgument(
            f"convert quantizes only language models of optimized families, and {blueprint.source.name} is not one. "
            'Load it with quantize="int8" and call save.'
        )
    weights = None if options.random_weights else model_source(model, options)
    (_convert_decoder if is_decoder else _convert_module)(blueprint, weights, folder)


def _is_decoder(blueprint: ModelConfig) -> bool:
    """A bare model may have no head, and stays bare unless quantizing shows that it is meant for LLM."""
    config = blueprint.config
    if blueprint.options.quantize or getattr(config, "quantization_config", None) or not config.architectures:
        return blueprint.is_for_fast_decoder
    if any(each.config.get("task_type") not in (None, "CAUSAL_LM") for each in blueprint.adapters):
        return False
    return blueprint.has_fast_description and config.architectures[0].endswith(("ForCausalLM", "LMHeadModel"))


def _convert_decoder(blueprint: ModelConfig, weights: ModelSource | None, folder: str) -> None:
    contents = blueprint.fetch_contents(weights) if weights else blueprint.expected_contents()
    description, dtype = contents.description, contents.dtype
    tensors = contents.tensors or random_tensors(plan_decoder(description, [1]), dtype)
    tensors = quantized(description, tensors, formats_of(description, tensors, contents.quantize))
    save_decoder(folder, description, tensors, dtype, read_files(blueprint))


def _convert_module(blueprint: ModelConfig, weights: ModelSource | None, folder: str) -> None:
    from shardwise.autoshard.modules.save import save_pretrained
    from shardwise.autoshard.modules.skeleton import InCaller
    from shardwise.autoshard.planner import skeleton_from_config, with_sources
    from shardwise.checkpoint.companions import Companions
    from shardwise.tensors.module_tree import named_tensors

    catalog = blueprint.read_catalog(weights) if weights else None
    skeleton = with_sources(skeleton_from_config(blueprint, None), blueprint, None, catalog, may_add_head=False)
    state = skeleton.module.state_dict(keep_vars=True)
    # By identity, so that tied names share a source. Tensors that were started afresh have their values at hand.
    sources: dict[int, TensorSource] = {id(each): InCaller(tuple(each.shape), each) for each in state.values()}
    held = dict(named_tensors(skeleton.module))
    sources |= {id(held[name]): source for name, source in skeleton.sources.items()}
    tensors = {name: sources[id(each)] for name, each in state.items()}
    dtypes = {name: dtype_name(each.dtype) for name, each in state.items()}

    def add_files(new: Path) -> None:
        Companions(blueprint.adapted_source, with_tokenizer=not blueprint.options.tokenizer).write(new)
        if blueprint.options.tokenizer:
            read_files(blueprint).write(new)

    save_pretrained(folder, skeleton.module, tensors, dtypes, add_files)
