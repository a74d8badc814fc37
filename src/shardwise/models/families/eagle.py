"""EAGLE heads, as their authors, SpecForge and speculators save them. They are Llama layers, whatever the model is."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import LlamaConfig

from shardwise.checkpoint.names import WRAPPER
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, explained
from shardwise.models.families.common import linear, rms_norm
from shardwise.models.families.llama import attentions, llama_like, mlps
from shardwise.models.families.registry import check_sizes
from shardwise.models.spec import EagleSpec, ModelSpec
from shardwise.models.weight_map import match_checkpoint, our_name
from shardwise.models.weight_specs import NormSpec
from shardwise.tensors.sources import ListedTensor, same_values, whole

Settings = Mapping[str, Any]  # a head's config.json

_OF_LAYERS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "hidden_act rms_norm_eps max_position_embeddings rope_theta rope_scaling rope_parameters"
)
_TAPS = "eagle_aux_hidden_state_layer_ids"
_RENAMES = (("midlayer.", "layers.0."),)


def is_named_head(settings: Settings) -> bool:
    """The config of an EAGLE 1 or 2 head often looks like that of a model with one layer."""
    return "draft_vocab_size" in settings or "eagle" in _names(settings)


def holds_head(names: Collection[str]) -> bool:
    return any(WRAPPER.sub("", name).removeprefix("model.") == "fc.weight" for name in names)


def expected_head(settings: Settings, model: ModelSpec) -> ModelSpec:
    """From the config alone: with no biases, with the model's tables where they fit, and with evenly spread ids."""
    is_third = "draft_vocab_size" in settings or "eagle3" in _names(settings)
    head = _describe(settings, model, is_third, ())
    count = _token_count(settings, head)
    token_ids = tuple(row * head.vocabulary // count for row in range(count)) if count < head.vocabulary else None
    borrowed = [head.embedding, *([] if token_ids else [head.head.weight])] if head.hidden == model.hidden else []
    return _with(head, token_ids=token_ids, borrowed=frozenset(borrowed))


def match_head(
    settings: Settings, catalog: Mapping[str, ListedTensor], model: ModelSpec, model_tensors: Mapping[str, Any]
) -> tuple[ModelSpec, dict[str, ListedTensor]]:
    """A table that the head lacks, or has only copied, is the model's."""
    head = _describe(settings, model, any("hidden_norm" in name for name in catalog), catalog)
    found = {our_name(head, name): tensor for name, tensor in catalog.items()}
    token_ids = _read_token_ids(
        _token_count(settings, head), head, found.pop("model.d2t", None), found.pop("model.t2d", None)
    )
    tables = {head.embedding: model.embedding} | ({} if token_ids else {head.head.weight: model.head_weight})
    borrowed = [
        own
        for own, theirs in tables.items()
        if head.hidden == model.hidden and (own not in found or same_values(found[own], model_tensors[theirs]))
    ]
    return match_checkpoint(
        _with(head, token_ids=token_ids, borrowed=frozenset(borrowed)), found, borrowed, is_strict=True
    )


def _describe(settings: Settings, model: ModelSpec, is_third: bool, names: Collection[str]) -> ModelSpec:
    """Configs spell biases in several ways, or not at all, so those are taken from the tensors' `names`."""

    def has_bias(module: str) -> bool:
        return any(name.endswith(f"{module}.bias") for name in names)

    with explained("The EAGLE head's config is not valid"):
        of_layers = settings.get("transformer_layer_config") or settings
        config = LlamaConfig(**{name: of_layers[name] for name in _OF_LAYERS.split() if of_layers.get(name)})
        mixers = attentions(config, has_bias("q_proj"), has_bias("o_proj"))
        if is_third:  # its first layer attends from the embedding and the features, side by side
            mixers[0] = replace(mixers[0], inputs=2 * config.hidden_size)
        head = llama_like(config, mixers, mlps(config, has_bias("down_proj")))
        variants = dict(settings) | dict(settings.get("eagle_config") or {})
    check_sizes(head)
    for switch, usual in {"use_aux_hidden_state": is_third, "norm_output": False, "parallel_drafting": False}.items():
        if variants.get(switch) not in (usual, None):
            raise ShardwiseError(
                f"The EAGLE head's config sets {switch} to {variants[switch]}, which is not supported."
            )
    width = (settings.get("target_hidden_size") if is_third else None) or head.hidden
    if (width, head.vocabulary) != (model.hidden, model.vocabulary) or model.narrow_embedding:
        raise InvalidArgument(
            f"It is an EAGLE head for a model of width {width} with {head.vocabulary} tokens, but this one has the "
            f"width {model.embedding_width} and {model.vocabulary} tokens. Use a head that was trained for it."
        )
    head, fusion = replace(head, tied=False, renames=_RENAMES), linear("model.fc", has_bias("fc"))
    if not is_third:
        unapplied = NormSpec(None, None, config.rms_norm_eps, centered=False)
        layers = (replace(head.layers[0], norms=(unapplied, head.layers[0].norms[1])), *head.layers[1:])
        return replace(head, layers=layers, final_norm=None, eagle=EagleSpec(fusion, 2 * width))
    taps, norm = _taps(settings, len(model.layers)), rms_norm("model.layers.0.hidden_norm", config.rms_norm_eps)
    return replace(
        head, eagle=EagleSpec(fusion, len(taps) * width, taps, norm, bool(settings.get("norm_before_residual")))
    )


def _taps(settings: Settings, layers: int) -> tuple[int, ...]:
    """vLLM's setting names the layers whose inputs are read, and SpecForge's those whose outputs are."""
    with explained(f"The EAGLE head's {_TAPS} is not a list of numbers"):
        after = [int(each) + 1 for each in (settings.get("eagle_config") or {}).get(_TAPS) or ()]
        taps = sorted(map(int, settings.get(_TAPS) or after or (2, layers // 2, layers - 3)))
    if len(set(taps)) < len(taps) or not 0 <= taps[0] <= taps[-1] <= layers:
        raise InvalidArgument(
            f"It is an EAGLE-3 head that would read the inputs of the layers {taps}, which a model of {layers} layers "
            "cannot give. Use a head that was trained for this model."
        )
    return tuple(taps)


def _token_count(settings: Settings, head: ModelSpec) -> int:
    count = settings.get("draft_vocab_size") or head.vocabulary
    return check_integer("The EAGLE head's draft_vocab_size", count, 1, head.vocabulary)


def _read_token_ids(
    count: int, head: ModelSpec, offsets: ListedTensor | None, is_listed: ListedTensor | None
) -> tuple[int, ...] | None:
    """d2t holds each row's id less its index. With the whole vocabulary, the authors disregard it and t2d."""
    if count == head.vocabulary:
        return None
    if offsets is None or offsets.shape != (count,) or not offsets.dtype.startswith("int"):
        raise ShardwiseError(f"The EAGLE head has {count} of the model's tokens, but no d2t of {count} integers.")
    token_ids = offsets.read(whole(offsets.shape)) + np.arange(count)
    ordered = np.unique(token_ids)
    if len(ordered) < count or ordered[0] < 0 or ordered[-1] >= head.vocabulary:
        raise ShardwiseError(f"The d2t in {offsets.path} does not give {count} different ids below {head.vocabulary}.")
    if is_listed and not np.array_equal(np.flatnonzero(is_listed.read(whole(is_listed.shape))), ordered):
        raise ShardwiseError(f"The d2t and t2d in {offsets.path} name different tokens.")
    return tuple(token_ids.tolist())


def _names(settings: Settings) -> str:
    return str([settings.get(name) for name in ("architectures", "model_type", "speculators_model_type")]).lower()


def _with(head: ModelSpec, **changes: Any) -> ModelSpec:
    assert head.eagle
    return replace(head, eagle=replace(head.eagle, **changes))
