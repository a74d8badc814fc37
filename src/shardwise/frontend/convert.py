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
    model_config = ModelConfig(config or model, replace(options, devices="cpu"), Host())
    is_decoder = _is_decoder(model_config)
    if options.quantize and not is_decoder:
        raise InvalidArgument(
            f"convert quantizes only language models of optimized families, and {model_config.source.name} is not one. "
            'Load it with quantize="int8" and call save.'
        )
    source = None if options.random_weights else model_source(model, options)
    (_convert_decoder if is_decoder else _convert_module)(model_config, source, folder)


def _is_decoder(model_config: ModelConfig) -> bool:
    """A bare model may have no head, and stays bare unless quantizing shows that it is meant for LLM."""
    config = model_config.config
    if model_config.options.quantize or getattr(config, "quantization_config", None) or not config.architectures:
        return model_config.is_optimized_causal_lm
    if any(each.config.get("task_type") not in (None, "CAUSAL_LM") for each in model_config.adapters):
        return False
    return model_config.is_optimized and config.architectures[0].endswith(("ForCausalLM", "LMHeadModel"))


def _convert_decoder(model_config: ModelConfig, source: ModelSource | None, folder: str) -> None:
    weights = model_config.fetch_weights(source, merges=True) if source else model_config.expected_weights()
    spec, dtype = weights.spec, weights.dtype
    tensors = weights.tensors or random_tensors(spec, plan_decoder(spec, [1]), dtype)
    tensors = quantized(spec, tensors, formats_of(spec, tensors, weights.quantize))
    files = read_files(model_config, with_pipeline=bool(model_config.source.find("modules.json")))
    save_decoder(folder, spec, tensors, dtype, files, weights.tower)


def _convert_module(model_config: ModelConfig, source: ModelSource | None, folder: str) -> None:
    from shardwise.autoshard.modules.save import save_pretrained
    from shardwise.autoshard.modules.skeleton import InCaller
    from shardwise.autoshard.skeleton_builder import skeleton_from_config, with_sources
    from shardwise.checkpoint.companions import Companions
    from shardwise.tensors.module_tree import named_tensors

    catalog = model_config.read_catalog(source) if source else None
    skeleton = with_sources(skeleton_from_config(model_config, None), model_config, None, catalog, may_add_head=False)
    state = skeleton.module.state_dict(keep_vars=True)
    # By identity, so that tied names share a source. Tensors that were started afresh have their values at hand.
    sources: dict[int, TensorSource] = {id(each): InCaller(tuple(each.shape), each) for each in state.values()}
    held = dict(named_tensors(skeleton.module))
    sources |= {id(held[name]): source for name, source in skeleton.sources.items()}
    tensors = {name: sources[id(each)] for name, each in state.items()}
    dtypes = {name: dtype_name(each.dtype) for name, each in state.items()}

    def add_files(new: Path) -> None:
        Companions(
            model_config.adapted_source, with_tokenizer=not model_config.options.tokenizer, with_pipeline=True
        ).write(new)
        if model_config.options.tokenizer:
            read_files(model_config).write(new)

    save_pretrained(folder, skeleton.module, tensors, dtypes, add_files)
