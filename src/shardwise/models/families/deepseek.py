"""DeepSeek-V3, which Kimi K2 is too, and the families that are built on it: latent attention and routed experts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shardwise.errors import ShardwiseError
from shardwise.models.families.common import Config, Unsupported, layer_norm, linear, rms_norm, rotary
from shardwise.models.families.experts import deepseek_feed_forward
from shardwise.models.families.llama import layer_names, llama_like
from shardwise.models.layers.indexer import IndexerSpec
from shardwise.models.layers.latent_attention import LatentAttentionSpec, QueryCompression
from shardwise.models.spec import ModelSpec

_INNER_EPSILON = 1e-6  # of the norms inside attention, whatever the config says


def deepseek_v3(config: Config) -> ModelSpec:
    are_dense = [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    return _model(config, _attentions(config, bool(config.rope_interleave)), are_dense)


def glm4_moe_lite(config: Config) -> ModelSpec:
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise Unsupported("a partial_rotary_factor")
    return _model(config, _attentions(config, config.rope_interleave), _are_dense(config))


def deepseek_v32(config: Config) -> ModelSpec:
    mixers = _indexed_attentions(config, ["full"] * config.num_hidden_layers, interleaved=False)
    return _model(config, mixers, _are_dense(config))


def glm_moe_dsa(config: Config) -> ModelSpec:
    kinds = _by_layer(config, "indexer_types") if hasattr(config, "indexer_types") else None
    mixers = _indexed_attentions(config, kinds or ["full"] * config.num_hidden_layers, interleaved=True)
    return _model(config, mixers, _are_dense(config))


def _model(config: Config, mixers: Iterable[LatentAttentionSpec], are_dense: Sequence[bool]) -> ModelSpec:
    feed_forwards = (deepseek_feed_forward(config, *each) for each in zip(layer_names(config), are_dense, strict=True))
    return llama_like(config, mixers, feed_forwards)


def _are_dense(config: Config) -> list[bool]:
    return [kind != "sparse" for kind in _by_layer(config, "mlp_layer_types")]


def _by_layer(config: Config, setting: str) -> list[str]:
    if len(kinds := getattr(config, setting)) < config.num_hidden_layers:
        raise ShardwiseError(f"{setting} has {len(kinds)} entries for {config.num_hidden_layers} layers.")
    return list(kinds[: config.num_hidden_layers])


def _attentions(config: Config, interleaved: bool) -> Iterator[LatentAttentionSpec]:
    rotation, bias = replace(rotary(config, config.qk_rope_head_dim), interleaved=interleaved), config.attention_bias
    for module in (f"{name}.self_attn" for name in layer_names(config)):
        compression = None
        if config.q_lora_rank is not None:
            norm = rms_norm(f"{module}.q_a_layernorm", _INNER_EPSILON)
            compression = QueryCompression(config.q_lora_rank, linear(f"{module}.q_a_proj", bias), norm)
        yield LatentAttentionSpec(
            heads=config.num_attention_heads,
            latent_dim=config.kv_lora_rank,
            plain_dim=config.qk_nope_head_dim,
            rotated_dim=config.qk_rope_head_dim,
            value_dim=config.v_head_dim,
            compression=compression,
            query=linear(f"{module}.q_b_proj" if compression else f"{module}.q_proj"),
            down=linear(f"{module}.kv_a_proj_with_mqa", bias),
            latent_norm=rms_norm(f"{module}.kv_a_layernorm", _INNER_EPSILON),
            up=linear(f"{module}.kv_b_proj"),
            output=linear(f"{module}.o_proj", bias),
            rotary=rotation,
            scale=_score_scale(config),
        )


def _score_scale(config: Config) -> float:
    """YaRN's mscale_all_dim stretches the whole score, and not only its rotated part."""
    rope, mscale = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        mscale += 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
    return float(mscale**2 * (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5)


def _indexed_attentions(config: Config, kinds: Sequence[str], interleaved: bool) -> Iterator[LatentAttentionSpec]:
    """`interleaved` is for the indexers. A layer of the kind "shared" has none, and uses the last selection."""
    if kinds[0] == "shared":
        raise ShardwiseError("indexer_types starts with 'shared', but no earlier layer has an indexer.")
    selecting = 0
    for index, (name, mixer) in enumerate(zip(layer_names(config), _attentions(config, True), strict=True)):
        if kinds[index] == "shared":
            yield replace(mixer, selection_of=selecting, most_seen=config.index_topk)
            continue
        module, selecting = f"{name}.self_attn.indexer", index
        indexer = IndexerSpec(
            *(config.index_n_heads, config.index_head_dim, config.index_topk),
            *(linear(f"{module}.wq_b"), linear(f"{module}.wk"), linear(f"{module}.weights_proj")),
            layer_norm(f"{module}.k_norm", _INNER_EPSILON),
            replace(mixer.rotary, interleaved=interleaved),
        )
        yield replace(mixer, indexer=indexer, most_seen=config.index_topk)
