"""Tiny transformers models with every parameter re-randomised, and comparisons against them."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GptOssConfig

import shardwise as sw

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [0, 50, 51, 100, 7, 19, 33, 2, 64, 90, 1, 11, 45, 76, 98, 23, 5, 60, 87, 14, 39]

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_GEMMA = _LLAMA | {"head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 9}
_GEMMA4 = _LLAMA | {"head_dim": 12, "global_head_dim": 24, "sliding_window": 8, "intermediate_size": 75}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6}
_SCALED_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.5,
}
_MIXTURE = _LLAMA | {"intermediate_size": 37, "num_experts_per_tok": 2}
_LOW_LIMIT = {"swiglu_limit": 0.9} if hasattr(GptOssConfig, "swiglu_limit") else {}  # older versions ignore it
_GPT = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 96, "n_positions": 256}
_LFM2 = _LLAMA | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "pad_token_id": None}
_LATENT = _LLAMA | {"num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": 35, "kv_lora_rank": 22}
_LATENT |= {"qk_nope_head_dim": 9, "qk_rope_head_dim": 6, "v_head_dim": 11, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 37, "n_group": 2, "topk_group": 1}
_INDEXED = _LATENT | {"index_n_heads": 19, "index_head_dim": 10, "index_topk": 7}  # with few heads, scores tie at 0
# Two or three ranks cut a group of these heads.
_DELTA_NET = _LLAMA | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_value_heads": 10,
    "linear_num_key_heads": 5,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 7,
}
_DELTA_NET_MOE = _DELTA_NET | {
    "num_experts": 5,
    "num_experts_per_tok": 4,  # a route that rounding changes stays in the state, so it should weigh little
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 29,
}
_NEMOTRON_H = {name: size for name, size in _LLAMA.items() if name != "num_hidden_layers"} | {
    "hybrid_override_pattern": "M-*EM",
    "head_dim": 16,
    "mamba_num_heads": 10,
    "n_groups": 5,
    "mamba_head_dim": 7,
    "ssm_state_size": 12,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 37,
    "moe_shared_expert_intermediate_size": 29,
    "routed_scaling_factor": 2.5,
}
_GRANITE_HYBRID = _LLAMA | {
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
    "num_local_experts": 5,
    "intermediate_size": 37,
    "shared_intermediate_size": 50,
}
SIZES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA | {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "ministral3": _LLAMA | {"head_dim": 10, "max_position_embeddings": 256, "rope_parameters": _SCALED_QUERIES},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 24},
    "qwen3_moe": _LLAMA | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37},
    "qwen2_moe": _MIXTURE | {"num_experts": 5, "moe_intermediate_size": 23, "shared_expert_intermediate_size": 41},
    "glm4_moe": _MIXTURE
    | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 23, "routed_scaling_factor": 2.5},
    "minimax_m2": _MIXTURE | {"num_local_experts": 5, "head_dim": 12, "rotary_dim": 6},
    "gpt_oss": _MIXTURE | {"num_local_experts": 5, "head_dim": 12, "sliding_window": 7} | _LOW_LIMIT,
    "llama4_text": _MIXTURE
    | {"num_local_experts": 5, "head_dim": 12, "intermediate_size_mlp": 50, "interleave_moe_layer_step": 2}
    | {"no_rope_layer_interval": 2, "attention_chunk_size": 11, "floor_scale": 5, "attn_scale": 0.5},
    "qwen3_next": _DELTA_NET_MOE,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET_MOE,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"layer_types": ["sliding_attention", "full_attention"] * 3, "final_logit_softcapping": 2.0}
    | {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 10},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi3": _LLAMA | {"hidden_size": 80, "num_attention_heads": 10, "num_key_value_heads": 5, "pad_token_id": 0},
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 8},
    "gpt_neox": {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 8},
    "opt": {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 4},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 8},
    "lfm2": _LFM2 | {"block_multiple_of": 7, "tie_word_embeddings": False},
    "lfm2_moe": _LFM2
    | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": None},
    "nemotron_h": _NEMOTRON_H,
    "granitemoehybrid": _GRANITE_HYBRID | _MULTIPLIERS | {"logits_scaling": 0.7},
    "granite": _LLAMA | _MULTIPLIERS | {"logits_scaling": 0.7},
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None},
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}


def tiny_config(family, **changes):
    settings = {"vocab_size": 101, "bos_token_id": None, "eos_token_id": None} | SIZES[family] | changes
    return AutoConfig.for_model(family, **copy.deepcopy(settings))  # some configs write into rope_parameters


def tiny(family="llama", seed=0, **changes):
    model = AutoModelForCausalLM.from_config(
        tiny_config(family, **changes), attn_implementation="eager", experts_implementation="eager"
    )
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm_weight = name.endswith("weight") and ("norm" in name or "ln_" in name)
            is_norm_weight &= not family.startswith(("gemma2", "gemma3"))  # whose norms add the 1 themselves
            is_norm_weight &= not family.startswith(("qwen3_5", "qwen3_next")) or "linear_attn" in name  # likewise
            parameter.normal_(float(is_norm_weight), 0.1, generator=generator)
            if name.endswith("A_log"):  # so that some heads of a recurrence remember far back
                parameter.uniform_(-4, 1, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.1, generator=generator)
            if name.endswith("layer_scalar"):
                buffer.normal_(1, 0.2, generator=generator)
    return model.eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def dealt(plan, unit):
    """How many heads, say, each rank holds: a list by rank for each layer."""
    return [[len(shard[unit]) for shard in each.shards] for each in plan.sublayers if unit in each.shards[0]]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def logits_of(model, ids):
    """Uncached and eager, so that the reference's own cache plays no part."""
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits_of(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


def as_table(logprobs):
    return torch.tensor([[entry[token] for token in range(len(entry))] for entry in logprobs])


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_matches(llm, model, prompt=PROMPT, new_tokens=16):
    """The prompt's logits, the greedy tokens, and the whole distribution at every cached step."""
    assert_close(llm.logits(prompt), logits_of(model, prompt))
    vocabulary = model.config.vocab_size
    [out] = llm.generate(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True, logprobs=vocabulary)
    expected = logits_of(model, prompt + out.token_ids)[len(prompt) - 1 : -1]
    assert out.token_ids == expected.argmax(-1).tolist()
    assert len(out.token_ids) == new_tokens
    assert_close(as_table(out.logprobs), expected.log_softmax(-1))


def assert_folder_matches(folder, model, **options):
    with sw.LLM(folder, **{"tp": 2} | options) as llm:
        assert_matches(llm, model)
