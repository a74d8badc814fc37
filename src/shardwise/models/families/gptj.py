"""GPT-J: attention and the MLP side by side behind one norm, and rotary pairs that are neighbours."""

from shardwise.backends.interface import Rotary
from shardwise.models.families.common import Config, activation, layer_norm, linear, plain_frequencies
from shardwise.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec


def gptj(config: Config) -> ModelSpec:
    epsilon = config.layer_norm_epsilon
    rotary = Rotary(plain_frequencies(10000, config.rotary_dim or config.n_embd), interleaved=True)

    def layer(index: int) -> LayerSpec:
        name = f"transformer.h.{index}"
        norm = layer_norm(f"{name}.ln_1", epsilon)
        qkv = tuple(linear(f"{name}.attn.{part}_proj") for part in "qkv")
        return LayerSpec(
            name=name,
            attention_norm=norm,
            attention=AttentionSpec(qkv, linear(f"{name}.attn.out_proj"), rotary=rotary),
            mlp_norm=norm,
            mlps=(MlpSpec(linear(f"{name}.mlp.fc_in", bias=True), linear(f"{name}.mlp.fc_out", bias=True)),),
            activation=activation(f"{name}.mlp.act", config.activation_function),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.n_embd,
        inner=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        context=config.n_positions,
        context_limit=config.n_positions,
        embedding="transformer.wte.weight",
        layers=tuple(map(layer, range(config.n_layer))),
        final_norm=layer_norm("transformer.ln_f", epsilon),
        head=linear("lm_head", bias=True),
        tied=config.tie_word_embeddings,
        residual="parallel",
        prefix="transformer.",
    )
