"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from shardwise.backends.interface import Activation, Routing
from shardwise.models.families.common import Config, linear, windows_by_layer_type
from shardwise.models.families.experts import routed_experts
from shardwise.models.families.llama import attentions, layer_names, llama_like
from shardwise.models.layers.experts import ExpertsSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stacking
from shardwise.models.weight_specs import ActivationSpec

_STACKING = Stacking(is_saved=True, transposed=True, interleaved=True)


def gpt_oss(config: Config) -> ModelSpec:
    # Older versions of transformers have no settings for these.
    alpha, limit = float(getattr(config, "swiglu_alpha", 1.702)), float(getattr(config, "swiglu_limit", 7))
    swiglu = ActivationSpec(Activation("clamped_swiglu", (alpha, limit)))

    def experts(block: str) -> ExpertsSpec:
        router = RouterSpec(linear(f"{block}.router", bias=True), Routing(config.num_experts_per_tok))
        count, inner = config.num_local_experts, config.intermediate_size
        return routed_experts(f"{block}.experts", count, inner, swiglu, router, bias=True, stacking=_STACKING)

    bias, names = config.attention_bias, layer_names(config)
    plain = attentions(config, bias, bias, windows_by_layer_type(config))
    mixers = (replace(each, sinks=f"{name}.self_attn.sinks") for name, each in zip(names, plain, strict=True))
    return llama_like(config, mixers, (experts(f"{name}.mlp") for name in names))
