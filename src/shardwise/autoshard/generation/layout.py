"""Laying out a language model that runs on transformers' code."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.autoshard.generation.vision import read_image_processor
from shardwise.autoshard.planner import Planner, quiet_transformers, skeleton_from_checkpoint, warn_if_little_is_split
from shardwise.autoshard.probe.calls import plain_autograd
from shardwise.autoshard.probe.generation import find_stepping
from shardwise.autoshard.probe.stand_in import with_stand_ins
from shardwise.autoshard.protocol.messages import ModuleJob
from shardwise.autoshard.protocol.torch_modes import check_for_engine
from shardwise.backends.platform import TORCH_PROCESS_BYTES
from shardwise.backends.registry import FALLBACK
from shardwise.errors import InvalidArgument, ShardwiseError, warn
from shardwise.models.families.common import scaled_length
from shardwise.planning.layout import ModelInfo
from shardwise.planning.memory import Footprint, MemoryBudget
from shardwise.planning.model_config import ModelConfig
from shardwise.sharding.ranges import Dealer
from shardwise.tensors.dtypes import STORAGE, dtype_name
from shardwise.tensors.module_tree import repeated_layers

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
DEFAULT_CONTEXT = 2048


def lay_out_module(model_config: ModelConfig) -> tuple[ModuleJob, ModelInfo]:
    options, family = model_config.options, model_config.config.model_type
    if options.backend not in ("auto", FALLBACK.name):
        raise InvalidArgument(f'backend="{options.backend}" has no kernels for {family}. Leave the option out.')
    images = read_image_processor(model_config)
    is_causal = _generates_text(model_config)
    if not is_causal and images is None:
        raise ShardwiseError(f"{model_config.source.name} ({family}) is no causal language model. Use shardwise.load.")
    takes_images = isinstance(images, ImageProcessor)
    model_class = "AutoModelForImageTextToText" if takes_images or not is_causal else "AutoModelForCausalLM"
    skeleton = skeleton_from_checkpoint(model_config, model_class, may_add_head=False)
    with quiet_transformers(), plain_autograd():
        stepping = find_stepping(with_stand_ins(skeleton.module))
    if takes_images and stepping.cache_field is None:
        images = f"The cache of {family} gives other logits than its whole text does. For images, use shardwise.load."
    planner = Planner(skeleton.module, skeleton.quantized, options)
    devices, plan = planner.fit(model_config.available)
    options = model_config.available.options_on(devices, options)
    dtype, limit = dtype_name(skeleton.module.dtype), context_limit(skeleton.module)
    budget = MemoryBudget(dtype, devices, options, limit or DEFAULT_CONTEXT, _scaled_limit(skeleton.module, limit))
    shares = options.shares_of(plan.tp)
    per_token = stepping.cache_items_per_token * STORAGE[dtype].itemsize
    is_full_width = plan.has_full_width
    budget.footprints = [
        Footprint(weights, TORCH_PROCESS_BYTES, per_token if is_full_width else int(per_token * share / sum(shares)))
        for weights, share in zip(plan.bytes_per_rank, shares, strict=True)
    ] * options.dp
    cache = budget.fit_cache(model_config.free_memory)
    uncached = "" if stepping.cache_field else " Its cache gives other logits, so each token runs the whole text again."
    reason = model_config.obstacle_to_decoder
    advice = _advice_on_own_code(model_config)
    warn(f"Since {reason}, the model runs on transformers' code, one sequence at a time.{uncached} {advice}".strip())
    warn_if_little_is_split(plan)
    vocab_ranges = Dealer(shares).deal(stepping.vocabulary)
    job = ModuleJob(skeleton.pickled(), plan, stepping.cache_field, vocab_ranges, replace(cache.capacity, paged=False))
    layers = list(repeated_layers(skeleton.module))
    return job, ModelInfo(
        devices,
        dtype,
        "transformers",
        stepping.vocabulary,
        layers,
        plan.parameters_read * options.dp,
        budget.context,
        cache.context,
        images,
        check_caller=partial(check_for_engine, skeleton.code),
    )


def _advice_on_own_code(model_config: ModelConfig) -> str:
    """Model cards ask for trust_remote_code long after transformers has taken the model in."""
    from shardwise.models.families.registry import FAMILIES
    from shardwise.models.families.wrappers import WRAPPERS

    config = model_config.config
    if not model_config.source.runs_own_code(config) or config.model_type not in FAMILIES | WRAPPERS:
        return ""
    return (
        "For the optimized implementation, leave out trust_remote_code. "
        'If the tokenizer needs it, add the config_overrides {"auto_map": {}} instead.'
    )


def _generates_text(model_config: ModelConfig) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config = model_config.config
    if model_config.source.runs_own_code(config):
        return "AutoModelForCausalLM" in config.auto_map
    # transformers would take the decoder alone out of an encoder-decoder, which gives nonsense.
    is_decoder_alone = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and (is_decoder_alone or not config.is_encoder_decoder)


def _scaled_limit(model: Any, limit: int | None) -> int | None:
    config = model.config.get_text_config()
    is_scaled = (getattr(config, "rope_parameters", None) or {}).get("factor")
    return scaled_length(config) if is_scaled and limit == getattr(config, "max_position_embeddings", 0) else limit


def context_limit(model: Any) -> int | None:
    config = model.config.get_text_config()
    limit = next((value for name in _CONTEXT_NAMES if (value := getattr(config, name, None)) and value > 0), None)
    for name, table in model.named_modules():  # RoBERTa's positions start after its padding index
        if "position" in name and isinstance(table, nn.Embedding) and table.num_embeddings == limit:
            return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
    return limit
