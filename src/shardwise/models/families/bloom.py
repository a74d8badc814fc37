"""BLOOM: ALiBi, a norm after the embedding, and queries, keys and values fused head by head."""

from shardwise.models.families.common import Config, activation, layer_norm, linear
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec


def bloom(config: Config) -> ModelSpec:
    epsilon, heads, head_dim = config.layer_norm_epsilon, config.n_head, config.hidden_size // config.n_head
    slopes = _alibi_slopes(heads)
    names = [f"transformer.h.{index}" for index in range(config.n_layer)]
    outputs = ("self_attention.dense", "mlp.dense_4h_to_h")
    # With both of these switches, transformers leaves out the biases of the two output projections.
    output_bias = not (config.slow_but_exact and config.pretraining_tp > 1)

    def layer(name: str) -> LayerSpec:
        qkv = linear(f"{name}.self_attention.query_key_value", bias=True)
        output, down = (linear(f"{name}.{module}", output_bias) for module in outputs)
        up = linear(f"{name}.mlp.dense_h_to_4h", bias=True)
        return LayerSpec(
            name=name,
            mixer=AttentionSpec(heads, heads, head_dim, (qkv,), output, fused_by_head=True, slopes=slopes),
            feed_forward=MlpSpec(4 * config.hidden_size, activation(f"{name}.mlp.gelu_impl", "gelu_new"), up, down),
            norms=tuple(layer_norm(f"{name}.{place}_layernorm", epsilon) for place in ("input", "post_attention")),
        )

    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        context=getattr(config, "seq_length", None) or 2048,
        context_limit=None,
        embedding="transformer.word_embeddings.weight",
        embedding_norm=layer_norm("transformer.word_embeddings_layernorm", epsilon),
        layers=tuple(map(layer, names)),
        final_norm=layer_norm("transformer.ln_f", epsilon),
        head=linear("lm_head"),
        tied=config.tie_word_embeddings,
        residual="from_norm" if config.apply_residual_connection_post_layernorm else "pre_norm",
        prefix="transformer.",
        unused=() if output_bias else tuple(f"{name}.{module}.bias" for name in names for module in outputs),
    )


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two, then every other slope of the next one's."""
    power = 1 << heads.bit_length() - 1
    exponents = [*range(1, power + 1), *(index + 0.5 for index in range(heads - power))]
    return tuple(2 ** (-8 * exponent / power) for exponent in exponents)
