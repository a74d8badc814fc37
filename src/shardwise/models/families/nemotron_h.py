"""Nemotron-H: each layer is only one of Mamba-2, attention without positions, an MLP and experts."""

from dataclasses import replace

from shardwise.models.families.common import Config, head_dim_of, linear, mlp, rms_norm
from shardwise.models.families.experts import grouped_router, routed_experts
from shardwise.models.families.recurrent import is_recurrent, mamba
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.experts import ExpertsSpec
from shardwise.models.layers.mamba import MambaSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec

_PARTS = ("up_proj", "down_proj")


def nemotron_h(config: Config) -> ModelSpec:
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        context=config.max_position_embeddings,
        context_limit=None,
        embedding="backbone.embeddings.weight",
        layers=tuple(_layer(config, *each) for each in enumerate(config.layers_block_type)),
        final_norm=rms_norm("backbone.norm_f", config.layer_norm_epsilon),
        head=linear("lm_head"),
        tied=False,  # transformers ignores its tie_word_embeddings
        prefix="backbone.",
        renames=(("model.", "backbone."), ("embedding.weight", "embeddings.weight")),
    )


def _layer(config: Config, index: int, kind: str) -> LayerSpec:
    name, stored = f"model.layers.{index}", f"backbone.layers.{index}"  # in transformers, and in checkpoints
    module, norms = f"{stored}.mixer", (rms_norm(f"{stored}.norm", config.layer_norm_epsilon),)
    if kind == "mlp":
        return LayerSpec(name, None, _mlp(config, module, config.intermediate_size), norms)
    if kind == "moe":
        return LayerSpec(name, None, _experts(config, module), norms)
    return LayerSpec(name, _mamba(config, module) if is_recurrent(kind) else _attention(config, module), None, norms)


def _mamba(config: Config, module: str) -> MambaSpec:
    return mamba(
        module,
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        function=config.mamba_hidden_act,
        epsilon=config.layer_norm_epsilon,
        bias=config.use_bias,
        convolution_bias=config.use_conv_bias,
        step_limits=config.time_step_limit,
    )


def _attention(config: Config, module: str) -> AttentionSpec:
    """transformers applies neither the config's attention_bias nor its sliding_window."""
    qkv, output = tuple(linear(f"{module}.{part}_proj") for part in "qkv"), linear(f"{module}.o_proj")
    return AttentionSpec(config.num_attention_heads, config.num_key_value_heads, head_dim_of(config), qkv, output)


def _mlp(config: Config, module: str, inner: int) -> MlpSpec:
    return mlp(module, inner, config.mlp_hidden_act, config.mlp_bias, _PARTS)


def _experts(config: Config, module: str) -> ExpertsSpec:
    count, inner, function = config.n_routed_experts, config.moe_intermediate_size, config.mlp_hidden_act
    router, shared = grouped_router(config, f"{module}.gate"), config.moe_shared_expert_intermediate_size
    into, back = (linear(f"{module}.{part}_latent_proj", config.mlp_bias) for part in ("fc1", "fc2"))
    return replace(
        routed_experts(f"{module}.experts", count, inner, function, router, _PARTS),
        shared=_mlp(config, f"{module}.shared_experts", shared or config.intermediate_size),
        latent=None if config.moe_latent_size is None else (config.moe_latent_size, into, back),
    )
