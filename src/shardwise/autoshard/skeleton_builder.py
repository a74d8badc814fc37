"""A transformers model's skeleton from its config, with the sources of its weights from its checkpoint."""

import contextlib
import copy
from collections import Counter
from typing import Any

from torch import nn

from shardwise.autoshard.modules.matrices import choose_formats, find_matrices
from shardwise.autoshard.modules.matrix_sources import has_quantized_parts, stored_format
from shardwise.autoshard.modules.quiet import quiet_transformers
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.planner import Planner
from shardwise.checkpoint.names import some_of
from shardwise.errors import ShardwiseError
from shardwise.logger import warn
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.methods import saved
from shardwise.quantization.methods.expected import expected_formats
from shardwise.sharding.regions import Quantization
from shardwise.system import no_garbage_collection
from shardwise.tensors.dtypes import MODEL_DTYPES
from shardwise.tensors.sources import Catalog


def skeleton_from_config(model_config: ModelConfig, model_class: Any, dtype: str | None = None) -> Skeleton:
    """With no sources yet. Only config.json and any adapter are fetched."""
    with no_garbage_collection():
        from shardwise.autoshard.modules.adapters import count_labels, trained_class
        from shardwise.checkpoint.meta_model import build_skeleton
    config = copy.deepcopy(model_config.config)
    adapters = [*model_config.adapters, *model_config.added_later]
    for adapter in reversed(adapters):
        model_class = model_class or trained_class(adapter)
    for labels in filter(None, map(count_labels, adapters)):
        config.num_labels = labels
    with quiet_transformers():
        dtype = model_config.available.runnable(dtype or model_config.dtype or "float32")
        module = build_skeleton(model_config.source, config, model_class, dtype)
        if model_config.adapters:  # an adapter that is trained on top of these names this as its base
            module.name_or_path = module.config.name_or_path = model_config.adapted_source.name
        return Skeleton(module, {}, _expected_formats(module, model_config))


def _expected_formats(module: nn.Module, model_config: ModelConfig) -> dict[str, Quantization]:
    config, kind = model_config.config, model_config.options.quantize
    if not (settings := getattr(config, "quantization_config", None)):
        return choose_formats(module, kind)
    if settings.get("quant_method") == saved.METHOD:  # only its tensors state their formats
        return choose_formats(module, kind or "int8")
    linears = [name for name, use in find_matrices(module).items() if use.role == "linear"]
    return choose_formats(module, kind, expected_formats(config, linears, ()))


def skeleton_for_plan(model_config: ModelConfig, model_class: Any) -> Skeleton:
    """Nothing more is fetched, but a quantized folder's files tell their formats better than its config."""
    skeleton = skeleton_from_config(model_config, model_class)
    if model_config.source.is_folder and getattr(model_config.config, "quantization_config", None):
        with contextlib.suppress(ShardwiseError):  # it may have only the config
            catalog = model_config.read_catalog()
            return with_sources(skeleton, model_config, model_class, catalog, model_class is not None)
    return skeleton


def skeleton_from_checkpoint(model_config: ModelConfig, model_class: Any, may_add_head: bool) -> Skeleton:
    skeleton, catalog = skeleton_from_config(model_config, model_class), None
    if not model_config.options.random_weights:
        is_known = model_config.dtype and not getattr(model_config.config, "quantization_config", None)
        if is_known and model_config.available.choices:  # spares a download that cannot be used
            planner = Planner(skeleton.module, skeleton.quantized, model_config.options)
            planner.check_room_for_weights(model_config.available.choices[-1], model_config.available)
        catalog = model_config.read_catalog()
    return with_sources(skeleton, model_config, model_class, catalog, may_add_head)


def with_sources(
    skeleton: Skeleton, model_config: ModelConfig, model_class: Any, catalog: Catalog | None, may_add_head: bool
) -> Skeleton:
    """With no catalog, they are random."""
    from shardwise.autoshard.modules.adapters import adapt, task_head
    from shardwise.autoshard.modules.weight_map import bind, bind_random
    from shardwise.checkpoint.meta_model import read_generation_config

    if catalog is None:
        skeleton.sources = bind_random(skeleton.module)
    else:
        stored = Counter(each.dtype for each in catalog.values() if len(each.shape) > 1 and each.dtype in MODEL_DTYPES)
        if model_config.dtype is None and stored and (dtype := stored.most_common(1)[0][0]) != "float32":
            skeleton = skeleton_from_config(model_config, model_class, dtype)
        is_other_class = type(skeleton.module).__name__ not in (model_config.config.architectures or ())
        has_new_labels = bool({"num_labels", "id2label"} & set(model_config.options.config_overrides or ()))
        catalog = catalog | task_head(skeleton.module, [*model_config.adapters, *model_config.added_later])
        skeleton.sources = bind(skeleton.module, catalog, may_add_head and is_other_class, has_new_labels)
        skeleton.untrained = [name for name, each in skeleton.module.named_parameters() if not each.is_meta]
        formats, base = _stored_formats(skeleton), skeleton.sources
        for adapter in model_config.adapters:
            skeleton.sources = adapt(skeleton.module, skeleton.sources, adapter)
        kept = {name: each for name, each in formats.items() if skeleton.sources.get(name) is base[name]}
        model_config.warn_of_dequantizing(formats.keys() - kept.keys())
        skeleton.quantized = choose_formats(skeleton.module, model_config.options.quantize, kept)
    with quiet_transformers():
        source = model_config.added_later[-1].source if model_config.added_later else model_config.adapted_source
        read_generation_config(skeleton.module, source.generation_source)
    return skeleton


def _stored_formats(skeleton: Skeleton) -> dict[str, QuantFormat]:
    uses = {name: use for name, use in find_matrices(skeleton.module).items() if name in skeleton.sources}
    found = {name: stored_format(skeleton.sources[name], use.is_transposed) for name, use in uses.items()}
    if mixed := [name for name in uses if not found[name] and has_quantized_parts(skeleton.sources[name])]:
        warn(f"The parts of {some_of(mixed)} are not quantized alike, so they are dequantized and take more memory.")
    return {name: each for name, each in found.items() if each}
