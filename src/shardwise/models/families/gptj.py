"""GPT-J: attention and the MLP side by side behind one norm, and rotary pairs that are neighbours."""

from shardwise.backends.interface import Rotary
from shardwise.models.families.common import Config, activation, layer_norm, linear, plain_frequencies
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec


def gptj(config: Config) -> ModelSpec:
    epsilon, heads, head_dim = config.layer_norm_epsilon, config.n_head, config.n_embd // config.n_head
    rotary = Rotary(plain_frequencies(10000, config.rotary_dim or config.n_embd), interleaved=True)

    def layer(index: int) -> LayerSpec:
        name = f"transformer.h.{index}"
        norm = layer_norm(f"{name}.ln_1", epsilon)
        qkv = tuple(linear(f"{name}.attn.{part}_proj") for part in "qkv")
        up, down = (linear(f"{name}.mlp.{n}", bias=True) for n in ("fc_in", "fc_out"))
        act = activation(f"{name}.mlp.act", config.activation_function)
        return LayerSpec(
            name=name,
            mixer=AttentionSpec(heads, heads, head_dim, qkv, linear(f"{name}.attn.out_proj"), rotary=rotary),
            feed_forward=MlpSpec(config.n_inner or 4 * config.n_embd, act, up, down),
            norms=(norm, norm),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.n_embd,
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
