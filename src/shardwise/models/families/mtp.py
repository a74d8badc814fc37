"""The multi-token prediction (MTP) layer that a checkpoint carries. It drafts as an EAGLE head does.

It is one more attention and one more feed-forward, like the model's last, so it borrows their specs and names.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from shardwise.checkpoint.names import mtp_tensors
from shardwise.errors import InvalidArgument
from shardwise.models.families.common import linear
from shardwise.models.spec import EagleSpec, LayerSpec, ModelSpec
from shardwise.models.weight_map import match_checkpoint, our_name
from shardwise.models.weight_specs import NormSpec
from shardwise.tensors.sources import ListedTensor

_FAMILIES = ("qwen3_next", "qwen3_5", "glm4_moe", "glm_moe_dsa", "deepseek_v3", "nemotron_h")  # by their types' starts
# What its own modules are called in Qwen's checkpoints, and in DeepSeek's, GLM's and Nemotron's.
_OWN_MODULES = {
    "fusion": ("fc", "eh_proj"),
    "embedding_norm": ("pre_fc_norm_embedding", "enorm"),
    "feature_norm": ("pre_fc_norm_hidden", "hnorm"),
    "final_norm": ("norm", "shared_head.norm", "final_layernorm"),
}
_TABLES = ("embed_tokens", "shared_head.head")  # copies of the model's
_NAME = re.compile(r"(?:.*?\blayers\.(\d+)\.|.*?\bmtp\.(?!layers\.))(.*)")  # the number of any layer, and the rest


def check_family(model_type: str) -> None:
    if not model_type.startswith(_FAMILIES):
        raise InvalidArgument(f'{model_type} models have no multi-token prediction layer. Use draft="ngram".')


def expected_mtp(model: ModelSpec) -> ModelSpec:
    def norm(module: str) -> NormSpec:
        assert model.final_norm
        return replace(model.final_norm, weight=_own_name(model, module))

    head = EagleSpec(
        fusion=linear(_own_name(model, "fusion").removesuffix(".weight"), bias=False),
        fusion_inputs=2 * model.hidden,
        embedding_norm=norm("embedding_norm"),
        feature_norm=norm("feature_norm"),
        borrowed=frozenset([model.embedding, model.head_weight]),
    )
    return replace(model, layers=_layers(model), final_norm=norm("final_norm"), eagle=head)


def match_mtp(model: ModelSpec, catalog: Mapping[str, ListedTensor]) -> tuple[ModelSpec, dict[str, ListedTensor]]:
    """If the checkpoint has several, the first drafts at every depth."""
    head, found = expected_mtp(model), {}
    parts = [(*each.groups(), name) for name in mtp_tensors(catalog) if (each := _NAME.match(name))]
    if not parts:
        raise InvalidArgument('The checkpoint has no multi-token prediction layer. Use draft="ngram".')
    numbers = sorted({int(number) for number, _, _ in parts if number})
    layers = dict(zip(numbers, head.layers, strict=False))
    for number, rest, name in parts:
        module = rest.removesuffix(".weight")
        if module in _TABLES or (number and int(number) not in layers):
            continue
        own = [role for role, modules in _OWN_MODULES.items() if module in modules]
        if own and not (number and module == "norm"):  # which in Nemotron is the layer's
            found[_own_name(model, own[0])] = catalog[name]
        else:
            found[our_name(model, f"{layers[int(number)].name}.{rest}" if number else name)] = catalog[name]
    return match_checkpoint(head, found, is_strict=True)


def _layers(model: ModelSpec) -> tuple[LayerSpec, ...]:
    if not model.cache_shapes:
        raise InvalidArgument('A model without attention has no multi-token prediction layer. Use draft="ngram".')
    attending = model.layers[max(each for each in model.cache_shapes if model.mixers[each].depends_on is None)]
    if attending.feed_forward:
        return (attending,)
    return attending, *[layer for layer in model.layers if layer.feed_forward][-1:]


def _own_name(model: ModelSpec, module: str) -> str:
    return f"{model.prefix}prediction.{module}.weight"
