"""From the options of `from_pretrained` to those of `LLM`."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardwise.compat.neuronx import configs
from shardwise.compat.neuronx.configs import NeuronConfig, changed
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_keywords

_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_QUANTIZED = {"s8": "int8", "f8e4m3fn": "fp8"}
_PARTS = {
    "sparse_attn": configs.SparseAttnConfig,
    "quant": configs.QuantizationConfig,
    "continuous_batching": configs.ContinuousBatchingConfig,
    "on_device_generation": configs.GenerationConfig,
}
_HONOURED = (*_PARTS, "padding_side", "use_2d_cache_ids", "lhs_aligned", "cast_logits_dtype", "output_all_logits")
_REFUSED = {
    "kv_cache_quant": "Leave it out, or use sw.LLM with kv_dtype.",
    "log_softmax_scores": "Leave it out, and apply log_softmax to the logits.",
    **dict.fromkeys(["is_eagle_target", "is_eagle_draft", "has_pre_attention_norm"], "Use sw.LLM with draft."),
    "quantize_method": 'Use "vector_dynamic": weights are always scaled before they are quantized.',
    **dict.fromkeys(["quantize_attn", "no_quantize_list"], "Leave it out: all the matrices are quantized, or none."),
    "enable_chunked_prefill": "Leave it out, and pass whole prompts: the ranks cut them into chunks.",
    "deterministic": "Leave it out, and call torch.manual_seed for samples that repeat.",
}
_TUNING_KEYWORDS = ("unroll", "context_unroll", "init_n_active_tokens", "prompt_batch_size", "reorder_cache")
_KEYWORDS = ("tp_degree", "amp", "batch_size", "n_positions", "context_length_estimate", "neuron_config", "devices")


def check_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"{name} must be a {kind.__name__} of shardwise.compat.neuronx, not {value!r}.")


def check_supported(config: configs.Config) -> None:
    for name in changed(config):
        if name in _REFUSED:
            raise InvalidArgument(f"{name}={getattr(config, name)!r} is not supported. {_REFUSED[name]}")


def check_neuron_config(config: NeuronConfig) -> None:
    check_kind("neuron_config", config, NeuronConfig)
    check_supported(config)
    for name, kind in _PARTS.items():
        if (part := getattr(config, name)) is not None:
            check_kind(name, part, kind)
            check_supported(part)
    check_choice("padding_side", config.padding_side, ("left", "right"))
    check_choice("cast_logits_dtype", config.cast_logits_dtype, _DTYPES.values())
    check_choice("group_query_attention", config.group_query_attention, (None, *map(str, configs.GQA)))
    for name in ("attention_layout", "collectives_layout", "cache_layout"):
        check_choice(name, getattr(config, name), list(map(str, configs.Layout)))
    if config.continuous_batching:
        check_integer("max_num_seqs", config.continuous_batching.max_num_seqs, 1)


def read_sizes(name: str, given: object) -> list[int]:
    sizes = given if isinstance(given, list | tuple) and given else [given]
    return sorted({check_integer(f"{name}, or each of a list of them,", size, 1) for size in sizes})


def precision_options(amp: str, quant: configs.QuantizationConfig | None) -> dict[str, Any]:
    if "-u8-" in str(amp):
        raise InvalidArgument(f"amp={amp!r} is not supported. Give one dtype, and a QuantizationConfig for 8 bits.")
    check_choice("amp", amp, _DTYPES)
    if quant:
        check_choice("quant_dtype", quant.quant_dtype, _QUANTIZED)
        check_choice("dequant_dtype", quant.dequant_dtype, _DTYPES)
    return {"dtype": _DTYPES[amp], "quantize": quant and _QUANTIZED[quant.quant_dtype]}


def attention_pattern(sparse: configs.SparseAttnConfig) -> dict[str, int]:
    if sparse.attn_type == "custom" or sparse.sparse_mask_dict:
        raise InvalidArgument('Custom masks are not supported. Use the attn_type "window" or "blk_sparse" alone.')
    kinds = {"blk_sparse": configs.BlkSparseAttnConfig, "window": configs.SlidingWindowAttnConfig}
    check_choice("attn_type", sparse.attn_type, kinds)
    sizes: Any = sparse.sparse_attn_config
    check_kind("sparse_attn_config", sizes, kinds[sparse.attn_type])
    if sparse.attn_type == "window":
        if not sparse.causal:
            raise InvalidArgument("A window with causal=False is centred on its token. Give causal=True.")
        return {"window": check_integer("window_size", sizes.window_size, 1) + 1}  # ours counts the token itself
    if sizes.num_random_blks and not sparse.same_mask_per_layer:
        raise InvalidArgument("same_mask_per_layer=False is not supported: all layers see the same random blocks.")
    return {
        "block_size": check_integer("blk_size", sizes.blk_size, 1),
        "local_blocks": check_integer("num_local_blks", sizes.num_local_blks, 1) // 2 + 1,  # half of them lie ahead
        "global_blocks": check_integer("num_global_blks", sizes.num_global_blks, 0),
        "random_blocks": check_integer("num_random_blks", sizes.num_random_blks, 0),
    }


def buckets(contexts: list[int], prompts: list[int], batches: list[int]) -> dict[str, list[int]]:
    """A lone context stands for the powers of two up to it, which are also our default."""
    given = {"context": contexts if len(contexts) > 1 else [], "prompt": prompts, "batch": batches}
    return {name: sizes for name, sizes in given.items() if sizes}


def unused_keywords(others: Mapping[str, Any]) -> list[str]:
    """Refuses any that do more than tune."""
    check_keywords(others, (*_KEYWORDS, *_TUNING_KEYWORDS, "prefixed_length"))
    if length := others.get("prefixed_length"):
        raise InvalidArgument(
            f"prefixed_length={length!r} is not supported. Pass whole prompts: the ranks reuse a start that they know."
        )
    return [name for name in _TUNING_KEYWORDS if others.get(name) is not None]


def unused_settings(config: NeuronConfig, amp: str) -> Iterator[str]:
    yield from (name for name in changed(config) if name not in _HONOURED)
    if config.quant and config.quant.dequant_dtype != amp:
        yield "dequant_dtype"
    for part in filter(None, (config.continuous_batching, config.on_device_generation)):
        yield from (
            name for name in changed(part) if name in ("max_model_len", "optimized_paged_attention", "max_length")
        )
