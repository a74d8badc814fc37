"""Qwen, from 2 to 3.5. The file of a vision model holds its text model, which needs no sections of rotary positions."""

from dataclasses import dataclass
from functools import partial

from shardwise.checkpoint.gguf.architectures.common import (
    NAMES,
    Original,
    experts,
    has_attention_bias,
    layer_types,
    llama_like,
    mlp_names,
)
from shardwise.checkpoint.gguf.changes import CONVOLUTIONS, DECAYS, Step, each, join, split, split_qkv
from shardwise.checkpoint.gguf.keys import Json, Keys
from shardwise.checkpoint.gguf.tensors import Encoded, joined, less_one

_FOR_IMAGES = ("rope.dimension_sections", "n_deepstack_layers")
_NAMES = NAMES | mlp_names("_shexp", "L.mlp.shared_expert") | {"ffn_gate_inp_shexp": "L.mlp.shared_expert_gate"}
_HYBRID = _NAMES | {
    "ssm_in": "L.linear_attn.in_proj_qkvz",
    "ssm_ba": "L.linear_attn.in_proj_ba",
    "attn_qkv": "L.linear_attn.in_proj_qkv",
    "attn_gate": "L.linear_attn.in_proj_z",
    "ssm_beta": "L.linear_attn.in_proj_b",
    "ssm_alpha": "L.linear_attn.in_proj_a",
    "ssm_conv1d": "L.linear_attn.conv1d",
    "ssm_a": "L.linear_attn.A_log",
    "ssm_dt.bias": "L.linear_attn.dt_bias",
    "ssm_norm": "L.linear_attn.norm",
    "ssm_out": "L.linear_attn.out_proj",
}
_SHARED_GATE = each(r"ffn_gate_inp_shexp\.", lambda tensor: tensor.reshaped(1, tensor.shape[-1]))
_HYBRID_STEPS = (
    partial(split_qkv, gated=True),
    _SHARED_GATE,
    CONVOLUTIONS,
    DECAYS,
    each(r"(?!ssm_).*norm\.weight", lambda tensor: tensor.mapped(less_one)),
)


def qwen2(keys: Keys) -> Original:
    keys.ignore(*_FOR_IMAGES)
    return Original(llama_like(keys, "qwen2", "Qwen2ForCausalLM"), _NAMES)


def qwen2_moe(keys: Keys) -> Original:
    # The oldest files state no widths of experts.
    for key, name in [("expert", "ffn_down_exps"), ("expert_shared", "ffn_down_shexp")]:
        if entry := keys.file.entries.get(f"blk.0.{name}.weight"):
            keys.left.setdefault(f"{key}_feed_forward_length", entry.shape[-1])
    settings = llama_like(keys, "qwen2_moe", "Qwen2MoeForCausalLM") | _shared_experts(keys, renormalizes=False)
    return Original(settings | {"qkv_bias": has_attention_bias(keys)}, _NAMES, (split_qkv, _SHARED_GATE))


def qwen3(keys: Keys) -> Original:
    return Original(_qwen3(keys, "qwen3", "Qwen3ForCausalLM"), _NAMES)


def qwen3_moe(keys: Keys) -> Original:
    settings = _qwen3(keys, "qwen3_moe", "Qwen3MoeForCausalLM") | experts(keys) | _routed(keys, renormalizes=True)
    return Original(settings, _NAMES)


def qwen3_next(keys: Keys) -> Original:
    """The converter sorted the rows of in_proj_qkvz, which go by key head, into queries, keys, values and gates."""
    heads = _Heads.take(keys)
    settings = _hybrid(keys, heads, "qwen3_next", "Qwen3NextForCausalLM") | _shared_experts(keys, renormalizes=True)
    parts = {"queries": heads.key_width, "keys": heads.key_width, "values": heads.value_width}
    by_head = join([*parts, "attn_gate.weight"], "ssm_in.weight", heads.keys)
    return Original(settings, _HYBRID, (*_HYBRID_STEPS, split("attn_qkv.weight", parts), by_head))


def qwen3_5(keys: Keys) -> Original:
    heads = _Heads.take(keys)
    return Original(_hybrid(keys, heads, "qwen3_5_text", "Qwen3_5ForCausalLM"), _HYBRID, _qwen3_5_steps(heads))


def qwen3_5_moe(keys: Keys) -> Original:
    heads = _Heads.take(keys)
    keys.agree("expert_weights_norm", True)
    settings = _hybrid(keys, heads, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
    return Original(settings | _shared_experts(keys, renormalizes=True), _HYBRID, _qwen3_5_steps(heads))


def _qwen3(keys: Keys, model_type: str, class_name: str, rotates_part: bool = False) -> Json:
    keys.ignore(*_FOR_IMAGES)
    return llama_like(keys, model_type, class_name, rotates_part) | {"attention_bias": has_attention_bias(keys)}


def _routed(keys: Keys, renormalizes: bool) -> Json:
    return {
        "moe_intermediate_size": keys.take("expert_feed_forward_length"),
        "norm_topk_prob": keys.take("expert_weights_norm", renormalizes),
    }


def _shared_experts(keys: Keys, renormalizes: bool) -> Json:
    return (experts(keys, "num_experts") | _routed(keys, renormalizes)) | {
        "shared_expert_intermediate_size": keys.take("expert_shared_feed_forward_length"),
        "mlp_only_layers": [index for index, has in enumerate(keys.layers_with("ffn_up.weight")) if has],
    }


@dataclass(frozen=True)
class _Heads:
    """Of a gated delta net."""

    keys: int
    key_dim: int
    values: int
    value_width: int

    @staticmethod
    def take(keys: Keys) -> "_Heads":
        return _Heads(
            *(keys.take(f"ssm.{key}") for key in ("group_count", "state_size", "time_step_rank", "inner_size"))
        )

    @property
    def key_width(self) -> int:
        return self.keys * self.key_dim

    @property
    def value_dim(self) -> int:
        return self.value_width // self.values


def _hybrid(keys: Keys, heads: _Heads, model_type: str, class_name: str) -> Json:
    keys.ignore("full_attention_interval", "attention.recurrent_layers")  # the tensors tell
    return (_qwen3(keys, model_type, class_name, rotates_part=True)) | {
        **layer_types(keys.layers_with("ssm_a"), "linear_attention"),
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel"),
        "linear_num_key_heads": heads.keys,
        "linear_key_head_dim": heads.key_dim,
        "linear_num_value_heads": heads.values,
        "linear_value_head_dim": heads.value_dim,
    }


def _qwen3_5_steps(heads: _Heads) -> tuple[Step, ...]:
    """The converter put the first value head of every key head first, then all the second ones, and so on."""

    def grouped(tensor: Encoded, unit: int = heads.value_dim, axis: int = 0) -> Encoded:
        return tensor.reordered(heads.keys, heads.values // heads.keys, unit, axis)

    def with_values_grouped(tensor: Encoded) -> Encoded:
        start = 2 * heads.key_width
        return joined([tensor.rows(range(start)), grouped(tensor.rows(range(start, tensor.shape[0])))])

    merged = {"attn_qkv.weight": 2 * heads.key_width + heads.value_width, "attn_gate.weight": heads.value_width}
    return (
        *_HYBRID_STEPS,
        split("attn_qkv_gate.weight", merged),
        split("ssm_beta_alpha.weight", {"ssm_beta.weight": heads.values, "ssm_alpha.weight": heads.values}),
        each(r"(attn_qkv|ssm_conv1d)\.", with_values_grouped),
        each(r"attn_gate\.", grouped),
        each(r"ssm_a$|ssm_(alpha|beta|dt)\.", partial(grouped, unit=1)),
        each(r"ssm_out\.weight", partial(grouped, axis=1)),
    )
