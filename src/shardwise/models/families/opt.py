"""OPT: learned positions from row 2. The 350M model also has norms after its blocks and narrow embeddings."""

from shardwise.models.families.common import Config, activation, layer_norm, linear
from shardwise.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec


def opt(config: Config) -> ModelSpec:
    bias = config.enable_bias

    def norm(module: str) -> NormSpec:
        return layer_norm(module, 1e-5, config.layer_norm_elementwise_affine)

    def layer(index: int) -> LayerSpec:
        name = f"model.decoder.layers.{index}"
        qkv = tuple(linear(f"{name}.self_attn.{part}_proj", bias) for part in "qkv")
        return LayerSpec(
            name=name,
            attention_norm=norm(f"{name}.self_attn_layer_norm"),
            attention=AttentionSpec(qkv, linear(f"{name}.self_attn.out_proj", bias)),
            mlp_norm=norm(f"{name}.final_layer_norm"),
            mlps=(MlpSpec(linear(f"{name}.fc1", bias), linear(f"{name}.fc2", bias)),),
            activation=activation(f"{name}.activation_fn", config.activation_function),
        )

    width, final_norm = config.word_embed_proj_dim, "model.decoder.final_layer_norm"
    narrow = (width, linear("model.decoder.project_in"), linear("model.decoder.project_out"))
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.ffn_dim,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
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
