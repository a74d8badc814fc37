"""OPT: learned positions from row 2. The 350M model also has norms after its blocks and narrow embeddings."""

from shardwise.models.families.common import Config, activation, layer_norm, linear
from shardwise.models.layers.attention import AttentionSpec
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.spec import LayerSpec, ModelSpec
from shardwise.models.weight_specs import NormSpec


def opt(config: Config) -> ModelSpec:
    bias, heads = config.enable_bias, config.num_attention_heads

    def norm(module: str) -> NormSpec:
        return layer_norm(module, 1e-5, config.layer_norm_elementwise_affine)

    def layer(index: int) -> LayerSpec:
        name = f"model.decoder.layers.{index}"
        qkv = tuple(linear(f"{name}.self_attn.{part}_proj", bias) for part in "qkv")
        output, up, down = (linear(f"{name}.{n}", bias) for n in ("self_attn.out_proj", "fc1", "fc2"))
        act = activation(f"{name}.activation_fn", config.activation_function)
        return LayerSpec(
            name=name,
            mixer=AttentionSpec(heads, heads, config.hidden_size // heads, qkv, output),
            feed_forward=MlpSpec(config.ffn_dim, act, up, down),
            norms=(norm(f"{name}.self_attn_layer_norm"), norm(f"{name}.final_layer_norm")),
        )

    width, final_norm = config.word_embed_proj_dim, "model.decoder.final_layer_norm"
    narrow = (width, linear("model.decoder.project_in"), linear("model.decoder.project_out"))
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        context=config.max_position_embeddings,
        context_limit=config.max_position_embeddings,
        embedding="model.decoder.embed_tokens.weight",
        narrow_embedding=narrow if width != config.hidden_size else None,
        position_table="model.decoder.embed_positions.weight",
        position_offset=2,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=norm(final_norm) if config.do_layer_norm_before and not config._remove_final_layer_norm else None,
        head=linear("lm_head"),
        tied=config.tie_word_embeddings,
        residual="pre_norm" if config.do_layer_norm_before else "post_norm",
        unused=(f"{final_norm}.weight", f"{final_norm}.bias") if config._remove_final_layer_norm else (),
    )
