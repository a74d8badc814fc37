"""A language model that runs on its own code, before it is laid out: its skeleton, its context and its route."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.autoshard.generation.route_check import RouteCheck
from shardwise.autoshard.generation.vision import read_image_processor
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.planner import Planner
from shardwise.autoshard.runner.route import Route
from shardwise.autoshard.skeleton_builder import skeleton_for_plan, skeleton_from_checkpoint
from shardwise.errors import ShardwiseError
from shardwise.models.families.common import scaled_length
from shardwise.planning.model_config import ModelConfig
from shardwise.tensors.dtypes import dtype_name
from shardwise.tensors.sources import TensorSource

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
_TRAINED_NAMES = ("max_sequence_length", "seq_length", "n_ctx", "block_size")  # which need not be limits
_LEAST_CHECKED = 64
DEFAULT_CONTEXT = 2048


class OwnCodeModel:
    """Without `has_weights`, only its config is fetched."""

    adapters = ()  # none runs unmerged

    def __init__(self, model_config: ModelConfig, has_weights: bool = True) -> None:
        self.model_config, self._has_weights = model_config, has_weights
        self._images = read_image_processor(model_config)

    @property
    def model_class(self) -> str | None:
        """None if it does not generate text."""
        of_text = _class_for_text(self.model_config)
        is_for_images = isinstance(self._images, ImageProcessor) or (self._images is not None and of_text is None)
        return "AutoModelForImageTextToText" if is_for_images else of_text

    @property
    def is_for_generation(self) -> bool:
        """Unlike a classifier or an encoder, say, of a type that can generate."""
        [name, *_] = self.model_config.config.architectures or ["ForCausalLM"]
        return self.model_class is not None and name.endswith(("ForCausalLM", "LMHeadModel", "ConditionalGeneration"))

    @cached_property
    def skeleton(self) -> Skeleton:
        model_config = self.model_config
        if self.model_class is None:
            name, family = model_config.source.name, model_config.config.model_type
            raise ShardwiseError(f"{name} ({family}) does not generate text from text. Use shardwise.load.")
        if self._has_weights:
            return skeleton_from_checkpoint(model_config, self.model_class, may_add_head=False)
        return skeleton_for_plan(model_config, self.model_class)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.skeleton.module, self.skeleton.quantized, self.model_config.options)

    @property
    def dtype(self) -> str:
        return dtype_name(self.skeleton.module.dtype)

    @property
    def tensors(self) -> Mapping[str, TensorSource]:
        return self.skeleton.sources

    @property
    def settings(self) -> dict[str, Any]:
        """What two copies of the model must agree in, beside their tensors."""
        fields = json.loads(self.skeleton.module.config.to_json_string(use_diff=True))
        return {name: each for name, each in fields.items() if name not in ("_name_or_path", "transformers_version")}

    @property
    def context(self) -> int:
        """By default."""
        config = self.skeleton.module.config.get_text_config()
        trained = (each for name in _TRAINED_NAMES if type(each := getattr(config, name, None)) is int and each > 1)
        return context_limit(self.skeleton.module) or next(trained, DEFAULT_CONTEXT)

    @property
    def limit(self) -> int | None:
        """Of max_context."""
        config, limit = self.skeleton.module.config.get_text_config(), context_limit(self.skeleton.module)
        is_scaled = self._rope.get("factor") and limit == getattr(config, "max_position_embeddings", 0)
        return scaled_length(config) if is_scaled else limit

    @property
    def short_length(self) -> int | None:
        """Under LongRoPE, a sequence that grows past it is computed again."""
        return self._rope.get("original_max_position_embeddings") if self._rope.get("rope_type") == "longrope" else None

    @cached_property
    def check(self) -> RouteCheck:
        context = min(max(self.model_config.options.max_context or self.context, _LEAST_CHECKED), self.limit or 2**24)
        return RouteCheck(self.skeleton.module, context, self._may_take_images)

    @property
    def route(self) -> Route:
        return self.check.route

    @property
    def images(self) -> ImageProcessor | str | None:
        """As PromptReader takes it."""
        if isinstance(self._images, ImageProcessor) and not self._may_take_images:
            return "With pp, a model on transformers' code takes only text. For images, leave pp out."
        if self._may_take_images and self.route.cache_field is None:
            family = self.model_config.config.model_type
            return f"The cache of {family} gives other logits than its whole text does. For images, use shardwise.load."
        return self._images

    @property
    def _may_take_images(self) -> bool:
        return isinstance(self._images, ImageProcessor) and self.model_config.options.pp == 1

    @property
    def _rope(self) -> dict[str, Any]:
        return getattr(self.skeleton.module.config.get_text_config(), "rope_parameters", None) or {}


def _class_for_text(model_config: ModelConfig) -> str | None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

    config, causal, to_sequence = model_config.config, "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
    if model_config.source.runs_own_code(config):
        return next((name for name in (causal, to_sequence) if name in config.auto_map), None)
    # transformers would take the decoder alone out of an encoder-decoder, which gives nonsense.
    if config.is_encoder_decoder and not any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        return to_sequence if type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING else None
    return causal if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else None


def context_limit(model: Any) -> int | None:
    config = model.config.get_text_config()
    limit = next((value for name in _CONTEXT_NAMES if (value := getattr(config, name, None)) and value > 0), None)
    for name, table in model.named_modules():  # RoBERTa's positions start after its padding index
        if "position" in name and isinstance(table, nn.Embedding) and table.num_embeddings == limit:
            return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
    return limit
