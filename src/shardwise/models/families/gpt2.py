"""GPT-2: learned positions, and Conv1D weights, which are stored transposed."""

from shardwise.models.families.common import Config, activation, layer_norm, linear
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec
from shardwise.models.weight_specs import LinearSpec


def gpt2(config: Config) -> ModelSpec:
    epsilon, heads, head_dim = config.layer_norm_epsilon, config.n_head, config.n_embd // config.n_head

    def conv1d(module: str) -> LinearSpec:
        return linear(module, bias=True, transposed=True)

    def layer(index: int) -> LayerSpec:
        name = f"transformer.h.{index}"
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv, output = conv1d(f"{name}.attn.c_attn"), conv1d(f"{name}.attn.c_proj")
        up, down = conv1d(f"{name}.mlp.c_fc"), conv1d(f"{name}.mlp.c_proj")
        act = activation(f"{name}.mlp.act", config.activation_function)
        return LayerSpec(
            name=name,
            mixer=AttentionSpec(heads, heads, head_dim, (qkv,), output, scale=scale),
            feed_forward=MlpSpec(config.n_inner or 4 * config.n_embd, act, up, down),
            norms=(layer_norm(f"{name}.ln_1", epsilon), layer_norm(f"{name}.ln_2", epsilon)),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.n_embd,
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
