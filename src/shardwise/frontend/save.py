"""What goes into a language model's folder: the weights, wherever they are, and the files beside them."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint.companions import Companions
from shardwise.checkpoint.latent_halves import saved_whole
from shardwise.checkpoint.names import refuse_added_biases
from shardwise.checkpoint.source import EXACT_CLASS
from shardwise.checkpoint.wrapped import TowerSource, wrapped_name
from shardwise.checkpoint.writer import save_folder
from shardwise.errors import explained
from shardwise.logger import warn
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import as_saved
from shardwise.planning.model_config import ModelConfig
from shardwise.tensors.sources import TensorSource


@dataclass(frozen=True)
class ModelFiles:
    """Held in memory, since the source may be gone by the time of a save."""

    config: Any
    tokenizer: Any
    generation: Mapping[str, Any]  # generation_config.json, or else config.json
    code: Companions | None = None  # the model's own, if it runs, and its processor, if it takes images

    def write(self, folder: Path) -> None:
        from transformers import GenerationConfig

        if self.code:
            self.code.write(folder)
        self.config.to_json_file(folder / "config.json")
        generation = self.generation
        if "model_type" in generation:
            generation = {name: value for name, value in generation.items() if name in vars(GenerationConfig())}
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
        if self.tokenizer is not None:
            with explained("The tokenizer cannot be saved"):
                self.tokenizer.save_pretrained(folder)
            if (path := folder / "tokenizer_config.json").exists():
                path.write_text(json.dumps(json.loads(path.read_bytes()) | {EXACT_CLASS: True}, indent=2) + "\n")


def read_files(model_config: ModelConfig, with_pipeline: bool = False) -> ModelFiles:
    source, config, code = model_config.source, model_config.config, None
    if hasattr(config, "vision_config") and model_config.options.tokenizer is None:
        code = Companions(model_config.adapted_source, with_pipeline=with_pipeline)
    elif with_pipeline or source.runs_own_code(config):
        code = Companions(source, only_code=True, with_pipeline=with_pipeline)
    return ModelFiles(config, model_config.tokenizer, _read_generation(model_config), code)


def _read_generation(model_config: ModelConfig) -> dict[str, Any]:
    source, overrides = model_config.adapted_source.generation_source, model_config.options.config_overrides or {}
    settings = source.read_json("generation_config.json")
    if settings is None:  # older models keep these in their config
        if doubt := source.doubt("generation_config.json"):
            warn(f"Stop tokens and sampling defaults come from config.json.{doubt}")
        settings = source.read_json("config.json") or {}
    if "eos_token_id" in overrides:
        settings["eos_token_id"] = overrides["eos_token_id"]
    return settings


def _tower_tensors(tower: TowerSource | None) -> dict[str, TensorSource]:
    """No rank holds them, so they come from the model's files."""
    if tower is None:
        return {}
    if tower.catalog is not None and not tower.adapters:
        return dict(tower.tensors())
    from shardwise.autoshard.modules.tower import tower_tensors

    return tower_tensors(tower)


def save_decoder(
    folder: str | os.PathLike[str],
    spec: ModelSpec,
    tensors: Mapping[str, TensorSource],
    dtype: str,
    files: ModelFiles,
    tower: TowerSource | None = None,
) -> None:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )

    from shardwise.models.families.registry import describe
    from shardwise.models.families.wrappers import WRAPPERS, has_tower, owner_of_tie

    config = copy.deepcopy(files.config)
    text = config.get_text_config()
    config.dtype = text.dtype = dtype
    owner_of_tie(config).tie_word_embeddings = text.tie_word_embeddings = spec.tied
    text.vocab_size = spec.vocabulary
    refuse_added_biases(sorted(tensors.keys() - plan_decoder(describe(config), [1]).tensors.keys()))
    if has_tower(config):
        config.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[config.model_type]]
    elif config.model_type not in WRAPPERS and config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    vars(config).pop("auto_map", None)  # names code that did not run, and is not copied
    tensors = saved_whole(as_saved(spec.stacks, tensors))
    dtypes = dict.fromkeys(tensors, dtype) | {name: "float32" for each in spec.sublayers for name in each.unrounded}
    if has_tower(config):
        tensors = {wrapped_name(config, name): each for name, each in tensors.items()} | _tower_tensors(tower)
        dtypes = dict.fromkeys(tensors, dtype) | {wrapped_name(config, name): each for name, each in dtypes.items()}
    save_folder(folder, tensors, dtypes, replace(files, config=config).write)
