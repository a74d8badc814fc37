"""A decoder as plain data: its sizes, its switches, and the names of its tensors in a checkpoint."""

from dataclasses import dataclass
from typing import Literal

from shardwise.backends.interface import Activation, Rotary

# How a layer joins attention (A) and the MLP (M) to its input x, through the norms N1 and N2:
Residual = Literal[
    "pre_norm",  # x += A(N1 x); x += M(N2 x)
    "parallel",  # x += A(N1 x) + M(N2 x)
    "post_norm",  # x = N1(x + A x); x = N2(x + M x)
    "from_norm",  # x = N1 x; x += A x; x = N2 x; x += M x
]


@dataclass(frozen=True)
class LinearSpec:
    weight: str
    bias: str | None = None
    transposed: bool = False  # stored [inputs, outputs], as GPT-2's Conv1D is
    half: int | None = None  # which half of the outputs, where a gate and an up projection share the tensor
    inputs: range | None = None  # which, where it is a part of a tensor that ranks hold whole


@dataclass(frozen=True)
class NormSpec:
    weight: str | None
    bias: str | None
    epsilon: float
    centered: bool
    weight_offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class ActivationSpec:
    fixed: Activation
    learned: tuple[tuple[str, tuple[int, ...]], ...] = ()  # name and shape of one-item tensors, its parameters


@dataclass(frozen=True)
class AttentionSpec:
    qkv: tuple[LinearSpec, ...]  # three, or one that holds all the queries, then keys, then values
    output: LinearSpec
    fused_by_head: bool = False  # the one holds each head's query, key and value together instead
    scale: float | None = None  # None for 1 / sqrt(head_dim)
    soft_cap: float | None = None
    rotary: Rotary = Rotary()  # noqa: RUF009
    window: int | None = None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None


@dataclass(frozen=True)
class MlpSpec:
    up: LinearSpec
    down: LinearSpec
    gate: LinearSpec | None = None

    @property
    def linears(self) -> list[LinearSpec]:
        return [each for each in (self.gate, self.up, self.down) if each]


@dataclass(frozen=True)
class LayerSpec:
    name: str
    attention_norm: NormSpec
    attention: AttentionSpec
    mlp_norm: NormSpec
    mlps: tuple[MlpSpec, ...]  # one, or the router's experts
    activation: ActivationSpec
    router: LinearSpec | None = None
    inner: int | None = None  # where it differs from the model's
    output_norms: tuple[NormSpec, NormSpec] | None = None  # on the results of A and M, with "pre_norm"


@dataclass(frozen=True)
class EagleSpec:
    """What makes a description that of an EAGLE head. Its vocabulary is the model's."""

    fusion: LinearSpec  # of the embedding and the features, or with taps, of their states
    fusion_inputs: int
    taps: tuple[int, ...] = ()  # EAGLE-3: the model's layers whose inputs it reads
    feature_norm: NormSpec | None = None  # EAGLE-3
    is_residual_normed: bool = False
    words: tuple[int, ...] | None = None  # the id of each row of the output head, if it has fewer than the model's
    borrowed: frozenset[str] = frozenset()  # the tables for which it uses the model's


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # the default length
    context_limit: int | None  # None where positions have no end

    embedding: str
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    head: LinearSpec
    tied: bool

    residual: Residual = "pre_norm"
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None
    slopes: tuple[float, ...] = ()  # ALiBi, by head
    position_table: str | None = None
    position_offset: int = 0  # the table's row for position 0
    embedding_norm: NormSpec | None = None
    narrow_embedding: tuple[int, LinearSpec, LinearSpec] | None = None  # its width; projections in and out
    experts_per_token: int = 0
    renormalize_experts: bool = True
    eagle: EagleSpec | None = None

    prefix: str = "model."  # which a checkpoint of the bare model leaves out
    renames: tuple[tuple[str, str], ...] = ()  # other spellings in checkpoints, and ours
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    unused: tuple[str, ...] = ()  # tensors that transformers loads, and does not apply

    @property
    def head_weight(self) -> str:
        return self.embedding if self.tied else self.head.weight

    @property
    def borrowed(self) -> frozenset[str]:
        return self.eagle.borrowed if self.eagle else frozenset()

    @property
    def embedding_width(self) -> int:
        return self.narrow_embedding[0] if self.narrow_embedding else self.hidden

    @property
    def window(self) -> int | None:
        """How far back any layer looks, unless one has no limit."""
        windows = [layer.attention.window or 0 for layer in self.layers]
        return max(windows) if all(windows) else None

    @property
    def layer_linears(self) -> list[LinearSpec]:
        """Of attention and the MLPs. Routers are not among them."""
        attentions = [each for layer in self.layers for each in (*layer.attention.qkv, layer.attention.output)]
        return attentions + [each for layer in self.layers for mlp in layer.mlps for each in mlp.linears]

    @property
    def transposed_weights(self) -> set[str]:
        return {linear.weight for linear in self.layer_linears if linear.transposed}

    @property
    def short_length(self) -> int | None:
        """Past this length a sequence's positions are rotated differently, so its cache must be computed again."""
        return self.layers[0].attention.rotary.short_length or None

    def kv_heads_read_by(self, heads: range) -> range:
        group = self.heads // self.kv_heads
        return range(heads.start // group, (heads.stop - 1) // group + 1) if heads else range(0)
