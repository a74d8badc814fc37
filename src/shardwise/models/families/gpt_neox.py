"""GPT-NeoX and Pythia: queries, keys and values fused head by head, and a partly rotated head."""

from shardwise.models.families.common import Config, activation, layer_norm, linear, rotary, rotary_context_limit
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec


def gpt_neox(config: Config) -> ModelSpec:
    epsilon, heads = config.layer_norm_eps, config.num_attention_heads
    head_dim = config.hidden_size // heads
    positions = rotary(config, int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0)))

    def layer(index: int) -> LayerSpec:
        name = f"gpt_neox.layers.{index}"
        qkv, output = (linear(f"{name}.attention.{n}", config.attention_bias) for n in ("query_key_value", "dense"))
        up, down = (linear(f"{name}.mlp.{n}", bias=True) for n in ("dense_h_to_4h", "dense_4h_to_h"))
        return LayerSpec(
            name=name,
            mixer=AttentionSpec(heads, heads, head_dim, (qkv,), output, fused_by_head=True, rotary=positions),
            feed_forward=MlpSpec(config.intermediate_size, activation(f"{name}.mlp.act", config.hidden_act), up, down),
            norms=tuple(layer_norm(f"{name}.{place}_layernorm", epsilon) for place in ("input", "post_attention")),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        context=config.max_position_embeddings,
        context_limit=rotary_context_limit(config),
        embedding="gpt_neox.embed_in.weight",
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=layer_norm("gpt_neox.final_layer_norm", epsilon),
        head=linear("embed_out"),
        tied=config.tie_word_embeddings,
        residual="parallel" if config.use_parallel_residual else "pre_norm",
        prefix="gpt_neox.",
        renames=(("lm_head.", "embed_out."),),
    )
