"""Real models' shapes as GGUF keys and tensors, with fewer layers.

The vocabulary shrinks with the depth, so that the output head keeps its share of the work.
"""

from typing import NamedTuple


class Shape(NamedTuple):
    architecture: str
    keys: dict
    tensors: dict  # their shapes, outermost first


def _model(architecture, keys, blocks, hidden, vocabulary, real_layers, tied=False):
    vocabulary = vocabulary * len(blocks) // real_layers // 32 * 32
    keys = keys | {"block_count": len(blocks), "embedding_length": hidden, "vocab_size": vocabulary}
    keys |= {"context_length": 4096, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    tensors = {"token_embd.weight": (vocabulary, hidden), "output_norm.weight": (hidden,)}
    if not tied:
        tensors["output.weight"] = (vocabulary, hidden)
    for index, block in enumerate(blocks):
        tensors |= {f"blk.{index}.{name}": shape for name, shape in block.items()}
    return Shape(architecture, keys, tensors)


def _heads(heads, kv_heads, key_dim, value_dim=None):
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": key_dim}
    return {f"attention.{key}": value for key, value in (sizes | {"value_length": value_dim or key_dim}).items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _norms(width, *names):
    return {f"{name}_norm.weight": (width,) for name in names}


def _attention(hidden, heads, kv_heads, dim):
    queries, keys = (heads * dim, hidden), (kv_heads * dim, hidden)
    return _weights(attn_q=queries, attn_k=keys, attn_v=keys, attn_output=queries[::-1])


def _mlp(hidden, inner, ending="", *experts):
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"ffn_{part}{ending}.weight": (*experts, *shape) for part, shape in shapes.items()}


def _experts(hidden, inner, count, chosen):
    keys = {"expert_count": count, "expert_used_count": chosen, "expert_feed_forward_length": inner}
    return keys, _weights(ffn_gate_inp=(count, hidden)) | _mlp(hidden, inner, "_exps", count)


def _qwen3_5(hidden, kv_heads, feed_forward):
    """Three gated delta nets and one gated attention, which is the pattern that repeats."""
    keys = _heads(16, kv_heads, 256) | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
    delta = _weights(attn_qkv=(8192, hidden), attn_gate=(4096, hidden), ssm_out=(hidden, 4096), ssm_norm=(128,))
    delta |= _weights(ssm_alpha=(32, hidden), ssm_beta=(32, hidden), ssm_conv1d=(8192, 4))
    delta |= {"ssm_a": (32,), "ssm_dt.bias": (32,)}
    attention = (
        _attention(hidden, 16, kv_heads, 256) | _weights(attn_q=(8192, hidden)) | _norms(256, "attn_q", "attn_k")
    )
    blocks = [mixer | feed_forward | _norms(hidden, "attn", "post_attention") for mixer in [delta] * 3 + [attention]]
    return keys | {f"ssm.{key}": value for key, value in sizes.items()}, blocks


def qwen3_5_4b():
    keys, blocks = _qwen3_5(2560, 4, _mlp(2560, 9216))
    return _model("qwen35", keys | {"feed_forward_length": 9216}, blocks, 2560, 248_320, real_layers=32, tied=True)


def llama_of_equal_bytes():
    """As large as `qwen3_5_4b`, with the attention of Llama 3.1 8B."""
    keys = _heads(32, 8, 128) | {"rope.dimension_count": 128, "feed_forward_length": 11_104}
    block = _attention(2560, 32, 8, 128) | _mlp(2560, 11_104) | _norms(2560, "attn", "ffn")
    return _model("llama", keys, [block] * 4, 2560, 248_320, real_layers=32, tied=True)


def llama_1b():
    """Llama-3.2-1B, with all its layers."""
    keys = _heads(32, 8, 64) | {"rope.dimension_count": 64, "feed_forward_length": 8192}
    block = _attention(2048, 32, 8, 64) | _mlp(2048, 8192) | _norms(2048, "attn", "ffn")
    return _model("llama", keys, [block] * 16, 2048, 128_256, real_layers=16, tied=True)


def qwen3_5_35b_a3b():
    routing, experts = _experts(2048, 512, 256, 8)
    keys, blocks = _qwen3_5(2048, 2, experts | _mlp(2048, 512, "_shexp") | _weights(ffn_gate_inp_shexp=(2048,)))
    keys |= routing | {"expert_shared_feed_forward_length": 512}
    return _model("qwen35moe", keys, blocks, 2048, 248_320, real_layers=40)


def gemma4_e2b():
    """Five layers with caches of their own, and five that read those and have twice the MLP."""
    slides, inners, blocks = ([True] * 4 + [False]) * 2, [6144] * 5 + [12_288] * 5, []
    for index, dim in enumerate(256 if each else 512 for each in slides):
        block = _attention(1536, 8, 1, dim) | _norms(dim, "attn_q", "attn_k") | _mlp(1536, inners[index])
        block |= _norms(1536, "attn", "post_attention", "ffn", "post_ffw", "post")
        block |= _weights(inp_gate=(256, 1536), proj=(1536, 256), layer_output_scale=(1,))
        blocks.append({a: b for a, b in block.items() if index < 5 or not a.startswith(("attn_k", "attn_v"))})
    keys = _heads(8, 1, 512) | {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": slides}
    keys |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4}
    keys |= {"attention.shared_kv_layers": 5, "embedding_length_per_layer_input": 256, "feed_forward_length": inners}
    shape = _model("gemma4", keys | {"final_logit_softcapping": 30.0}, blocks, 1536, 262_144, real_layers=35, tied=True)
    per_layer = _weights(per_layer_token_embd=(shape.keys["vocab_size"], 2560), per_layer_model_proj=(2560, 1536))
    shape.tensors.update(per_layer | _weights(per_layer_proj_norm=(256,), rope_freqs=(256,)))
    return shape


def gpt_oss_20b(layers=2):
    routing, experts = _experts(2880, 2880, 32, 4)
    block = _attention(2880, 64, 8, 64) | experts
    block |= {name.replace("weight", "bias"): shape[:-1] for name, shape in block.items()}
    block |= _weights(attn_sinks=(64,)) | _norms(2880, "attn", "post_attention")
    keys = _heads(64, 8, 64) | routing | {"feed_forward_length": 2880, "attention.sliding_window": 128}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    return _model("gpt-oss", keys, [block] * layers, 2880, 201_088, real_layers=24)


def glm_4_7_flash():
    """Without its one dense layer."""
    routing, experts = _experts(2048, 1536, 64, 4)
    block = _weights(attn_q_a=(768, 2048), attn_q_a_norm=(768,), attn_q_b=(20 * 256, 768))
    block |= _weights(attn_kv_a_mqa=(576, 2048), attn_kv_a_norm=(512,), attn_output=(2048, 20 * 256))
    block |= _weights(attn_k_b=(20, 512, 192), attn_v_b=(20, 256, 512)) | _norms(2048, "attn", "ffn")
    block |= experts | _mlp(2048, 1536, "_shexp") | {"exp_probs_b.bias": (64,)}
    sizes = {"q_lora_rank": 768, "kv_lora_rank": 512, "key_length_mla": 256, "value_length_mla": 256}
    keys = _heads(20, 1, 576, 512) | {f"attention.{key}": value for key, value in sizes.items()} | routing
    keys |= {"rope.dimension_count": 64, "feed_forward_length": 10_240, "expert_shared_count": 1}
    keys |= {"expert_gating_func": 2, "expert_weights_scale": 1.8, "expert_weights_norm": True}
    return _model("deepseek2", keys, [block] * 3, 2048, 154_880, real_layers=47)


SHAPES = {
    "Llama-3.2-1B": llama_1b(),
    "Qwen3.5-4B": qwen3_5_4b(),
    "Qwen3.5-35B-A3B": qwen3_5_35b_a3b(),
    "gemma-4-E2B": gemma4_e2b(),
    "gpt-oss-20b": gpt_oss_20b(),
    "GLM-4.7-Flash": glm_4_7_flash(),
}
