"""Writing a checkpoint from another, or from a config. No ranks start, and no tensor is held whole."""

from dataclasses import replace
from pathlib import Path

from shardwise.checkpoint.catalog import stored_dtype
from shardwise.checkpoint.quantized.schemes import Catalog
from shardwise.checkpoint.replacing import check_destination
from shardwise.checkpoint.tensors import TensorSource
from shardwise.decoder.adapting import adapted
from shardwise.decoder.loading import random_tensors
from shardwise.decoder.matching import match_checkpoint
from shardwise.decoder.planning import plan_decoder
from shardwise.decoder.quantizing import codings_of, quantized
from shardwise.errors import InvalidArgument
from shardwise.ranks.host import Host
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.options import Options
from shardwise.startup.saving import read_files, save_decoder


def convert_model(model: str, folder: str, config: str | None, options: Options) -> None:
    """`config` names the model that has the config and the tokenizer, if `model` has only weights."""
    target = check_destination(folder)  # before any download
    if any(Path(options.source(each).name).resolve() == target for each in (model, config) if each):
        raise InvalidArgument(f"{folder} is the model's own folder, which may be its only copy. Give another.")
    if target.suffix == ".gguf":
        raise InvalidArgument(
            f"convert writes a folder of safetensors, and no GGUF file. Give another name than {folder}."
        )
    blueprint = Blueprint(config or model, replace(options, devices="cpu"), Host())
    is_decoder = _is_decoder(blueprint)
    if options.quantize and not is_decoder:
        raise InvalidArgument(
            f"convert quantizes only the language models of fast families, and {blueprint.source.name} is none. "
            'Load it with quantize="int8" and call save.'
        )
    catalog = None if options.random_weights else blueprint.read_catalog(options.source(model))
    (_convert_decoder if is_decoder else _convert_module)(blueprint, catalog, folder)


def _is_decoder(blueprint: Blueprint) -> bool:
    """A bare model may have no head, and stays bare unless quantizing shows that it is meant for LLM."""
    config = blueprint.config
    if blueprint.options.quantize or getattr(config, "quantization_config", None) or not config.architectures:
        return blueprint.is_for_fast_decoder
    return blueprint.has_fast_description and config.architectures[0].endswith(("ForCausalLM", "LMHeadModel"))


def _convert_decoder(blueprint: Blueprint, catalog: Catalog | None, folder: str) -> None:
    description = blueprint.description
    tensors: dict[str, TensorSource]
    if catalog is None:
        dtype = blueprint.dtype or "float32"
        tensors = random_tensors(plan_decoder(description, [1]), dtype)
    else:
        description, found = match_checkpoint(description, catalog, blueprint.tensors_before_overrides())
        dtype = blueprint.dtype or stored_dtype(found)
        description, found = adapted(description, found, blueprint.adapter)
        tensors = dict(found)
    tensors = quantized(description, tensors, codings_of(description, tensors, blueprint.options.quantize))
    save_decoder(folder, description, tensors, dtype, read_files(blueprint))


def _convert_module(blueprint: Blueprint, catalog: Catalog | None, folder: str) -> None:
    from shardwise.modules.companions import Companions
    from shardwise.modules.skeleton import InCaller
    from shardwise.modules.tree import named_tensors
    from shardwise.remote.saving import save_pretrained
    from shardwise.startup.module_layout import skeleton_from_config, with_sources

    skeleton = with_sources(skeleton_from_config(blueprint, None), blueprint, None, catalog, may_add_head=False)
    state = skeleton.module.state_dict(keep_vars=True)
    # By identity, so that tied names share a source. Tensors that were started afresh have their values at hand.
    sources: dict[int, TensorSource] = {id(each): InCaller(tuple(each.shape), each) for each in state.values()}
    held = dict(named_tensors(skeleton.module))
    sources |= {id(held[name]): source for name, source in skeleton.sources.items()}
    tensors = {name: sources[id(each)] for name, each in state.items()}
    dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in state.items()}

    def add_files(new: Path) -> None:
        Companions(blueprint.source, with_tokenizer=not blueprint.options.tokenizer).write(new)
        if blueprint.options.tokenizer:
            read_files(blueprint).write(new)

    save_pretrained(folder, skeleton.module, tensors, dtypes, add_files)
