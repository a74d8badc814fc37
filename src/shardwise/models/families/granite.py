"""Granite: Llama with multipliers on the embeddings, the attention scores, the residual branches and the logits.

Granite 4 may have Mamba-2 in place of attention, and experts beside its MLP.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from shardwise.backends.interface import Rotary, Routing
from shardwise.models.families.common import Config, Unsupported, activation, linear
from shardwise.models.families.experts import routed_experts
from shardwise.models.families.llama import attentions, layer_names, llama_like, mlps
from shardwise.models.families.recurrent import is_recurrent, mamba
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.interface import FeedForwardSpec, MixerSpec
from shardwise.models.layers.mamba import MambaSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stacking

_STACK_NAMES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
)


def granite(config: Config) -> ModelSpec:
    return _describe(config, _attentions(config), mlps(config, config.mlp_bias))


def granite_hybrid(config: Config) -> ModelSpec:
    names, rotates = layer_names(config), config.position_embedding_type == "rope"
    layers = zip(
        names, config.layer_types, _attentions(config, () if rotates else [Rotary()] * len(names)), strict=False
    )
    mixers = (_mamba(config, f"{name}.mamba") if is_recurrent(kind) else plain for name, kind, plain in layers)
    spec = _describe(config, mixers, (_feed_forward(config, name) for name in names))
    renames = (*_STACK_NAMES, (".router.weight", ".router.layer.weight"))
    return replace(spec, context_limit=spec.context_limit if rotates else None, renames=renames)


def _describe(config: Config, mixers: Iterable[MixerSpec], feed_forwards: Iterable[FeedForwardSpec]) -> ModelSpec:
    return replace(
        llama_like(config, mixers, feed_forwards),
        input_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _attentions(config: Config, rotaries: Sequence[Rotary] = ()) -> list[AttentionSpec]:
    plain = attentions(config, config.attention_bias, config.attention_bias, rotaries=rotaries)
    return [replace(each, scale=config.attention_multiplier) for each in plain]


def _mamba(config: Config, module: str) -> MambaSpec:
    return mamba(
        module,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        function=config.hidden_act,
        epsilon=config.rms_norm_eps,
        bias=config.mamba_proj_bias,
        convolution_bias=config.mamba_conv_bias,
        step_limits=config.time_step_limit,
    )


def _feed_forward(config: Config, layer: str) -> FeedForwardSpec:
    if not config.shared_intermediate_size:
        raise Unsupported("a shared_intermediate_size of 0")
    gate, up = (replace(linear(f"{layer}.shared_mlp.input_linear"), half=half) for half in (0, 1))
    act = activation(f"{layer}.shared_mlp.activation", config.hidden_act)
    shared = MlpSpec(config.shared_intermediate_size, act, up, linear(f"{layer}.shared_mlp.output_linear"), gate)
    if not (count := config.num_local_experts):
        return shared
    block, stacking = f"{layer}.block_sparse_moe", Stacking(is_saved=True, published=_STACK_NAMES)
    router = RouterSpec(linear(f"{block}.router.layer"), Routing(config.num_experts_per_tok))
    routed = routed_experts(
        f"{block}.experts", count, config.intermediate_size, config.hidden_act, router, stacking=stacking
    )
    return replace(routed, shared=shared)
