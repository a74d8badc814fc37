"""The usual mixtures of experts, and the families that are Llama with one: Mixtral, Qwen2-MoE and Qwen3-MoE."""

from collections.abc import Sequence
from dataclasses import replace

from shardwise.backends.interface import Routing
from shardwise.errors import check_integer
from shardwise.models.families.common import (
    MLP_PARTS,
    Config,
    Unsupported,
    activation,
    linear,
    mlp,
    windows_by_layer_type,
)
from shardwise.models.families.llama import attentions, layer_names, llama_like
from shardwise.models.layers.experts import ExpertsSpec
from shardwise.models.layers.interface import FeedForwardSpec
from shardwise.models.layers.router import RouterSpec
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stacking
from shardwise.models.weight_specs import ActivationSpec

MIXTRAL_PARTS = ("w1", "w3", "w2")
MIXTRAL_RENAMES = ((".mlp.", ".block_sparse_moe."),)
_USUAL = Stacking()


def mixtral(config: Config) -> ModelSpec:
    def experts(block: str) -> ExpertsSpec:
        router = RouterSpec(linear(f"{block}.gate"), Routing(config.num_experts_per_tok))
        count, inner = config.num_local_experts, config.intermediate_size
        return routed_experts(f"{block}.experts", count, inner, config.hidden_act, router, MIXTRAL_PARTS)

    mixers = attentions(config, windows=[config.sliding_window] * config.num_hidden_layers)
    routed = (experts(f"{name}.block_sparse_moe") for name in layer_names(config))
    return replace(llama_like(config, mixers, routed), renames=MIXTRAL_RENAMES)


def qwen2_moe(config: Config) -> ModelSpec:
    mixers = attentions(config, config.qkv_bias, windows=windows_by_layer_type(config))
    return llama_like(config, mixers, qwen_feed_forwards(config, config.norm_topk_prob))


def qwen3_moe(config: Config) -> ModelSpec:
    bias, windows = config.attention_bias, [config.sliding_window] * config.num_hidden_layers
    mixers = attentions(config, bias, bias, windows, head_norms=True)
    return llama_like(config, mixers, qwen_feed_forwards(config, config.norm_topk_prob))


def routed_experts(
    name: str,
    count: int,
    inner: int,
    function: str | ActivationSpec,
    router: RouterSpec,
    parts: Sequence[str] = MLP_PARTS,
    bias: bool = False,
    stacking: Stacking = _USUAL,
) -> ExpertsSpec:
    act = activation(f"{name}.act_fn", function) if isinstance(function, str) else function
    check_integer("The config's number of experts", count, 1)
    mlps = tuple(mlp(f"{name}.{index}", inner, act, bias, parts) for index in range(count))
    return ExpertsSpec(name, mlps, router, stacking)


def qwen_experts(config: Config, block: str, renormalize: bool, stacking: Stacking = _USUAL) -> ExpertsSpec:
    router = RouterSpec(linear(f"{block}.gate"), Routing(config.num_experts_per_tok, renormalize=renormalize))
    count, inner = config.num_experts, check_integer("moe_intermediate_size", config.moe_intermediate_size, 1)
    routed = routed_experts(f"{block}.experts", count, inner, config.hidden_act, router, stacking=stacking)
    if not hasattr(type(config), "shared_expert_intermediate_size"):  # some Qwen3 configs state one that is not built
        return routed
    if not config.shared_expert_intermediate_size:
        raise Unsupported("a shared expert of no width")
    shared = mlp(f"{block}.shared_expert", config.shared_expert_intermediate_size, config.hidden_act)
    return replace(routed, shared=shared, shared_gate=linear(f"{block}.shared_expert_gate"))


def qwen_feed_forwards(config: Config, renormalize: bool, stacking: Stacking = _USUAL) -> list[FeedForwardSpec]:
    def feed_forward(index: int, name: str) -> FeedForwardSpec:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return mlp(f"{name}.mlp", config.intermediate_size, config.hidden_act)
        return qwen_experts(config, f"{name}.mlp", renormalize, stacking)

    return [feed_forward(*each) for each in enumerate(layer_names(config))]


def grouped_router(config: Config, module: str) -> RouterSpec:
    """DeepSeek-V3's, which many families have taken over."""
    routing = Routing(
        chosen=config.num_experts_per_tok,
        scores="sigmoid",
        renormalize=bool(config.norm_topk_prob),
        epsilon=1e-20,
        scale=float(config.routed_scaling_factor),
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    return RouterSpec(linear(module), routing, f"{module}.e_score_correction_bias")


def deepseek_experts(config: Config, block: str) -> ExpertsSpec:
    inner, router = config.moe_intermediate_size, grouped_router(config, f"{block}.gate")
    routed = routed_experts(f"{block}.experts", config.n_routed_experts, inner, config.hidden_act, router)
    if not config.n_shared_experts:
        return routed
    shared = mlp(f"{block}.shared_experts", inner * config.n_shared_experts, config.hidden_act)
    return replace(routed, shared=shared)


def deepseek_feed_forward(config: Config, layer_name: str, is_dense: bool) -> FeedForwardSpec:
    block = f"{layer_name}.mlp"
    return mlp(block, config.intermediate_size, config.hidden_act) if is_dense else deepseek_experts(config, block)
