"""The settings of transformers-neuronx, with its names and defaults. A model checks them when it is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self

from shardwise.errors import check_keywords


class Layout(StrEnum):
    HSB = "HSB"
    BSH = "BSH"
    SBH = "SBH"


class GQA(StrEnum):
    SHARD_OVER_HEADS = "shard-over-heads"
    SHARD_OVER_BATCH = "shard-over-batch"
    REPLICATED_HEADS = "replicated-heads"
    ALL_GATHER_HEADS = "all-gather-heads"


@dataclass
class Config:
    def __new__(cls, /, *_: Any, **options: Any) -> Self:
        check_keywords(options, [field.name for field in fields(cls)])
        return super().__new__(cls)


def changed(config: Config) -> list[str]:
    """The names of the settings that are not at their defaults."""
    values = ((field, getattr(config, field.name)) for field in fields(config))
    return [
        field.name for field, value in values if (tuple(value) if isinstance(value, list) else value) != field.default
    ]


@dataclass
class QuantizationConfig(Config):
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"
    quantize_method: str = "vector_dynamic"
    quantize_attn: bool = True
    no_quantize_list: Sequence[str] = ()


@dataclass(kw_only=True)
class ContinuousBatchingConfig(Config):
    max_num_seqs: int | None = None
    batch_size_for_shared_caches: int | None = None  # the older name
    max_model_len: int | None = None
    optimized_paged_attention: bool = False
    enable_chunked_prefill: bool = False

    def __post_init__(self) -> None:
        self.max_num_seqs = self.batch_size_for_shared_caches = self.max_num_seqs or self.batch_size_for_shared_caches


@dataclass(kw_only=True)
class GenerationConfig(Config):
    """With `per_batch_line`, a list has a value for each sequence."""

    max_length: int | None = None
    do_sample: bool = False
    top_k: int | list[int] | None = 50
    top_p: float | list[float] = 1.0
    top_p_min_tokens: int | list[int] = 1
    global_top_k: int | None = None
    eos_token_id: int | list[int] | None = None
    temperature: float | list[float] | None = 1.0
    dynamic: bool = False
    deterministic: bool = False
    per_batch_line: bool = False


@dataclass
class BlkSparseAttnConfig(Config):
    blk_size: int = 128
    num_global_blks: int = 0
    num_local_blks: int = 1
    num_random_blks: int = 0


@dataclass
class SlidingWindowAttnConfig(Config):
    window_size: int = 128


@dataclass
class SparseAttnConfig(Config):
    attn_type: str = "blk_sparse"
    causal: bool = False
    sparse_attn_config: BlkSparseAttnConfig | SlidingWindowAttnConfig | None = None
    same_mask_per_layer: bool = True
    sparse_mask_dict: Mapping[Any, Any] | None = None


@dataclass(kw_only=True)
class NeuronConfig(Config):
    sparse_attn: SparseAttnConfig | None = None
    quant: QuantizationConfig | None = None
    continuous_batching: ContinuousBatchingConfig | None = None
    on_device_generation: GenerationConfig | None = None
    padding_side: str = "left"
    use_2d_cache_ids: bool = False  # this and the next are older ways to say padding_side="right"
    lhs_aligned: bool = False
    cast_logits_dtype: str = "float32"
    output_all_logits: bool = False

    # These are refused.
    kv_cache_quant: Any = None
    log_softmax_scores: bool = False
    is_eagle_target: bool = False
    is_eagle_draft: bool = False
    has_pre_attention_norm: bool = True

    # These only tune.
    attention_layout: Layout | str = Layout.HSB
    collectives_layout: Layout | str = Layout.HSB
    cache_layout: Layout | str = Layout.SBH
    group_query_attention: GQA | str | None = None
    sequence_parallel_norm: bool = False
    sequence_parallel_norm_threshold: int = 2048
    bf16_rms_norm: bool = False
    on_device_embedding: bool = False
    all_reduce_dtype: str | None = None
    fuse_qkv: bool = False
    fuse_mlp: bool = False
    qkv_tiling: bool = False
    weight_tiling: bool = False
    mlp_in_weight_tiling_permute_order: Sequence[int] = (1, 2, 0, 3)
    mlp_out_weight_tiling_permute_order: Sequence[int] = (1, 2, 0, 3)
    mlp_out_weight_transpose: bool = False
    shard_over_sequence: bool = False
    duplicate_q_weight_sos: bool = False
    attn_output_transposed: bool = False
    fused_rmsnorm_qkv: bool = False
    fused_rmsnorm_mlp: bool = False
    compilation_worker_count: int | None = None
