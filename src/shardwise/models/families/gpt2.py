"""GPT-2: learned positions, and Conv1D weights, which are stored transposed."""

from shardwise.models.families.common import Config, activation, layer_norm, linear
from shardwise.models.spec import AttentionSpec, LayerSpec, LinearSpec, MlpSpec, ModelSpec


def gpt2(config: Config) -> ModelSpec:
    epsilon, head_dim = config.layer_norm_epsilon, config.n_embd // config.n_head

    def conv1d(module: str) -> LinearSpec:
        return linear(module, bias=True, transposed=True)

    def layer(index: int) -> LayerSpec:
        name = f"transformer.h.{index}"
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return LayerSpec(
            name=name,
            attention_norm=layer_norm(f"{name}.ln_1", epsilon),
            attention=AttentionSpec((conv1d(f"{name}.attn.c_attn"),), conv1d(f"{name}.attn.c_proj"), scale=scale),
            mlp_norm=layer_norm(f"{name}.ln_2", epsilon),
            mlps=(MlpSpec(conv1d(f"{name}.mlp.c_fc"), conv1d(f"{name}.mlp.c_proj")),),
            activation=activation(f"{name}.mlp.act", config.activation_function),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.n_embd,
        inner=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        context=config.n_positions,
        context_limit=config.n_positions,
        embedding="transformer.wte.weight",
        position_table="transformer.wpe.weight",
        layers=tuple(map(layer, range(config.n_layer))),
        final_norm=layer_norm("transformer.ln_f", epsilon),
        head=linear("lm_head"),
        tied=config.tie_word_embeddings,
        prefix="transformer.",
    )
