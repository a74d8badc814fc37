"""The few operations that the decoder is written against, and what it hands to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, cast

import numpy as np

from shardwise.backends.cache_spec import CacheGroups
from shardwise.backends.sparsity import Sparsity
from shardwise.quantization.codes import Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import Array

BLOCK_TOKENS = 16  # the cache's page; the C++ kernels assume it
FREED = -1  # in a block table, for a block that no token attends to any more
MOST_TREE_TOKENS = 63
NO_STATE = -1  # as a segment's source: zeros, as before the first token
NO_TOKEN = 2**31 - 2**24  # an id that no table has, so that only its given vector counts
UNIT_EPSILON = 1e-6  # added to the sum of squares where the delta rule scales a vector to length 1

Rows = Any  # a backend's activations, [tokens, width]
Matrix = Any  # a backend's weight, [outputs, inputs], with its bias; it has both sizes as attributes
Cache = Any  # a backend's KVCache: the keys and values of one layer, or of one layer of each of the CacheGroups
State = Any  # a backend's StateCache: the slots of one recurrent operation


class Segment(NamedTuple):
    """One or more tokens, which take a recurrent state from one slot to another, or to the same.

    It may read what an earlier segment of its chunk wrote. No other chunk of the step uses a slot that it writes.
    """

    tokens: int
    source: int
    target: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence within a step."""

    tokens: list[int]
    start: int  # the position of the first
    tables: Sequence[list[int]]  # the sequence's cache blocks, for each of the CacheGroups
    outputs: int  # how many of the last tokens get logits
    length: int = 0  # of the whole sequence, which LongRoPE depends on
    request: int = 0
    # The last tokens may be a tree. Each has an earlier one of them as its parent, or -1 for the token before them all.
    # They fill the next cache slots in order, but have the position after their parent's, and see only their ancestors.
    parents: tuple[int, ...] = ()
    vectors: Array | None = None  # float32 [tokens, width], for `given`
    copies: tuple[tuple[int, int], ...] = ()  # source and target of blocks to copy before the step, in order
    segments: tuple[Segment, ...] = ()  # with a recurrent state, they cover its tokens in order
    # For a Rotary with axes: int32 [n, 3], of the first n tokens. The others have position + shift on each axis.
    coordinates: Array | None = None
    shift: int = 0
    images: tuple[tuple[int, int], ...] = ()  # first and stop of each one's positions. They end before any tree.
    adapter: int = 0  # its place among an AdaptedMatrix's changes; 0 is none

    def positions(self) -> list[int]:
        first = self.start + len(self.tokens) - len(self.parents)
        positions = list(range(self.start, first))
        for parent in self.parents:
            positions.append(first if parent < 0 else positions[first - self.start + parent] + 1)
        return positions

    def all_coordinates(self) -> Array:
        coordinates = np.array(self.positions(), np.int32)[:, None].repeat(3, 1) + self.shift
        if self.coordinates is not None:
            coordinates[: len(self.coordinates)] = self.coordinates
        return coordinates

    def image_ends(self) -> list[int]:
        """For each token, the position after its image, or else after itself."""
        ends = [position + 1 for position in self.positions()]
        for first, stop in self.images:
            if stop > self.start + len(self.tokens) - len(self.parents):
                raise ValueError("an image does not end within its chunk")
            for position in range(max(first, self.start), stop):
                ends[position - self.start] = stop
        return ends


@dataclass(frozen=True)
class Capacity:
    step_tokens: int
    step_outputs: int
    cache_blocks: int
    paged: bool = True  # otherwise blocks only count memory: prompts are neither cut nor shared
    context: int = 0  # the longest sequence, which the cuda backend sizes its tables by
    sparsity: Sparsity | None = None  # for every layer, within its own window
    starts_as_zeros: bool = False  # for an EAGLE head, which may read slots of a reused prefix that it never wrote
    # A cache that is split by position lies on this many ranks. Each of a chunk's blocks then stands for `block_tokens`
    # positions, of which rank i keeps the i-th BLOCK_TOKENS, in its own block of that number.
    spread: int = 1
    groups: CacheGroups = CacheGroups()  # noqa: RUF009
    state_slots: int = 0  # none, unless some layer has a recurrent state
    most_running: int = 0  # if each sequence has a state outside the slots and the blocks

    @property
    def block_tokens(self) -> int:
        return BLOCK_TOKENS * self.spread

    @property
    def most_sequences(self) -> int:
        """With a recurrent state, that run at once. The other slots are left to snapshots."""
        return self.state_slots - self.state_slots // 8

    @property
    def cache_tokens(self) -> int:
        """That the cache holds in every layer at once."""
        return self.cache_blocks // len(self.groups) * self.block_tokens


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...] = ()  # one for each rotated pair of a head's first dimensions
    scale: float = 1.0
    interleaved: bool = False  # pairs are neighbours, rather than one from each half
    # LongRoPE: every position of a sequence longer than `short_length` uses these instead.
    long_frequencies: tuple[float, ...] = ()
    short_length: int = 0
    axes: tuple[int, ...] = ()  # by frequency, which of a token's coordinates turns it; with none, its position


class QueryScaling(NamedTuple):
    """Queries are multiplied by 1 + factor * log(1 + (position + offset) // period)."""

    factor: float
    period: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Array | None
    bias: Array | None
    epsilon: float
    centered: bool  # LayerNorm, rather than RMSNorm


class NormGroup(NamedTuple):
    columns: range  # that this rank has of it, which may be none
    counted: range  # those of them that no earlier rank has too
    size: int  # over all the ranks


@dataclass(frozen=True, eq=False)
class GroupNorm:
    """An RMSNorm of each group of a row's columns. The groups follow one another, and later columns are kept."""

    groups: tuple[NormGroup, ...]
    weight: Array  # for each column of the groups
    epsilon: float
    is_split: bool  # every rank then lists all the groups, and they all-reduce the sums of squares


@dataclass(frozen=True)
class Activation:
    function: str
    parameters: tuple[float, ...] = ()


class LowRank(NamedTuple):
    """`b(a(x))`, which is added to the outputs from `first` on. For a table, `a` is a table of shorter rows."""

    a: Matrix
    b: Matrix
    first: int


class MatrixChange(NamedTuple):
    """`factors * matrix(x) + terms + bias`. The vectors are float32, by output."""

    terms: tuple[LowRank, ...] = ()
    factors: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class AdaptedMatrix:
    """A matrix that each chunk's adapter changes in its own way. Only `embed` and `linear` take one."""

    base: Matrix
    changes: tuple[MatrixChange, ...]  # by adapter
    outputs: int

    @property
    def inputs(self) -> int:
        return int(self.base.inputs)


def base_of(matrix: Matrix) -> Matrix:
    return matrix.base if isinstance(matrix, AdaptedMatrix) else matrix


@dataclass(frozen=True)
class Projection:
    """`activation(gate(x)) * matrix(x)`, or `activation(matrix(x))` with no gate.

    The activation "clamped_swiglu", with the parameters alpha and limit, also clamps `matrix(x)` and adds 1 to it.
    """

    matrix: Matrix
    gate: Matrix | None = None
    activation: Activation | None = None
    gives_float32: bool = False  # even on a backend that rounds other results to the model's dtype


@dataclass(frozen=True)
class Mlp:
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Routing:
    """How a token's logits choose its experts and weigh them. The lower expert wins a tie."""

    chosen: int
    scores: Literal["softmax", "sigmoid"] = "softmax"  # the weights, before the fields below change them
    renormalize: bool = True  # divides the chosen weights by their sum plus `epsilon`
    epsilon: float = 0.0  # only with "sigmoid"
    scale: float = 1.0
    # Only with a correction bias: of equal groups of experts, only those with the best sums of two are open.
    groups: int = 1
    chosen_groups: int = 1
    weighs_inputs: bool = False  # rather than the experts' results
    correction_bias: Array | None = None  # only with "sigmoid": added to the scores for choosing, and not for weighing
    expert_scales: Array | None = None


def inner_width(experts: Sequence[Mlp]) -> int:
    """That of the experts which this rank holds, or 0 if it holds none."""
    [width] = {int(expert.up.matrix.outputs) for expert in experts} - {0} or {0}
    return width


@dataclass(frozen=True)
class HeadShare:
    """A rank's part of the projections, where the cache is split by position. Any of its ranges may be empty."""

    rank: int  # among those of Capacity.spread
    heads: range  # the queries that it computes, and whose results it wants
    kv_heads: range  # the keys and values that it computes
    given: range  # those of them that the others take from this rank; each head has exactly one giver


@dataclass(frozen=True)
class Attention:
    cache: Cache
    head_dim: int
    group_starts: tuple[int, ...]  # this rank's query heads [starts[i], starts[i + 1]) read its KV head i
    slopes: tuple[float, ...]  # ALiBi, by query head; zeros for none
    rotary: Rotary
    scale: float
    soft_cap: float | None  # scores become cap * tanh(score / cap)
    window: int | None
    query_norm: Norm | None
    key_norm: Norm | None
    # With one, the fields above are for all of the model's heads. The ranks put their queries, keys and values
    # together, each attends to its own positions, and they merge the results.
    share: HeadShare | None = None
    table: int = 0  # which of a chunk's. If the cache has more KV heads than the layer, it uses the first.
    is_window_aligned: bool = False  # it starts at a multiple of its size, rather than slides
    two_way: bool = False  # a token also sees the rest of its image
    value_norm: Norm | None = None
    query_scaling: QueryScaling | None = None
    sinks: tuple[float, ...] = ()  # by query head: one more score, whose value is zeros
    # Otherwise it takes only queries, and an earlier layer fills its cache. It can then come after `keep_outputs`.
    stores: bool = True

    @property
    def new_kv_heads(self) -> int:
        """Whose keys and values follow the queries."""
        return len(self.group_starts) - 1 if self.stores else 0


@dataclass(frozen=True, eq=False)
class Convolution:
    """Causal and depthwise. The last tap is for the token itself."""

    weight: Array  # float32 [taps, channels]
    bias: Array | None
    activation: Activation | None
    state: State  # [taps - 1, channels]


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """All the heads read one latent and one rotated key for each token. The latent is also their value."""

    caches: tuple[Cache, Cache]  # of those two, with one vector for each token
    table: int
    rank: int  # among those of Capacity.spread
    heads: int  # over all the ranks
    own: range  # the heads whose queries this rank has, and whose results it wants
    plain_dim: int  # of a query, before its rotated dimensions
    value_dim: int
    # Neither is quantized. They have the outputs of each of its own heads in turn.
    absorb: Matrix  # from a plain query to a query of latents
    expand: Matrix  # from a sum of latents to a value
    rotary: Rotary
    scale: float

    def attending(self, spread: int) -> tuple[int, range]:
        """How many heads attend on this rank, and which of those are its own."""
        return (self.heads, self.own) if spread > 1 else (len(self.own), range(len(self.own)))


@dataclass(frozen=True, eq=False)
class Indexer:
    """It scores a cached token by the sum over its heads of `weight * relu(query @ key)`."""

    cache: Cache  # with one key for each token
    table: int
    rank: int  # among those of Capacity.spread
    rotary: Rotary
    chosen: int  # how many of the best tokens it selects, over all the ranks
    context: int  # as in Capacity


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A linear recurrence with one decay for each head and token: gated delta net, or Mamba-2.

    With step = softplus(a + step_bias) within its limits, a token does `state *= exp(-rate * step)`, adds
    `outer(key, update)`, and gives `query @ state`. Mamba-2 updates by `step * value`, and adds `skip * value` to the
    result. The delta rule updates by `sigmoid(b) * (value - key @ state)`, with keys of length 1 and queries of length
    1 / sqrt(key_dim).
    """

    state: State  # [heads, key_dim, value_dim]
    group_starts: tuple[int, ...]  # this rank's heads [starts[i], starts[i + 1]) read its query and key i
    key_dim: int
    value_dim: int
    rates: Array  # float32, by head, like the other vectors
    step_biases: Array
    step_limits: tuple[float, float]
    skips: Array | None  # None for the delta rule

    @property
    def delta_rule(self) -> bool:
        return self.skips is None

    @property
    def heads(self) -> int:
        return self.group_starts[-1]

    @property
    def groups(self) -> int:
        return len(self.group_starts) - 1

    @property
    def gate_columns(self) -> range:
        """In a row that has one gate for each value, after the queries, keys and values."""
        first = 2 * self.groups * self.key_dim + self.heads * self.value_dim
        return range(first, first + self.heads * self.value_dim)


class Cached(NamedTuple):
    """Whole blocks of a cache, in a layout that every backend shares."""

    items: Array  # [tokens, keys and values, KV heads, head_dim], as stored: int8 is signed, and fp8 is its bits
    scales: Array | None  # for 8 bits: float32 [tokens, keys and values, KV heads]


class Operations(Protocol):
    def embed(self, table: Matrix, first: int, by_position: bool = False, scale: float = 1.0) -> Rows:
        """Looks up token ids, or positions, in a table whose rows start at `first`. Others give zeros."""

    def given(self, width: int) -> Rows:
        """The chunks' vectors, and zeros where they have none. They must not be consumed."""

    def linear(self, x: Rows, projection: Projection) -> Rows: ...

    def linears(self, x: Rows, projections: Sequence[Projection]) -> Rows:
        """Side by side. They would be one matrix, were they not quantized in different ways."""

    def experts(self, x: Rows, router_logits: Rows, experts: Sequence[Mlp], routing: Routing) -> Rows:
        """The weighted sum of each row's chosen experts.

        An expert may have an inner width of 0 while others don't, since another rank holds it whole.
        """

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Rotates, stores the keys and values of all the chunks, and only then attends. Consumes `qkv`."""

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        """The first columns of `x`, one for each channel."""

    def attend_latent(
        self, queries: Rows, latent: Rows, key: Rows, attention: LatentAttention, selection: Rows | None = None
    ) -> Rows:
        """Like `attend`. With a result of `select`, each token sees only its selection. Consumes `key`."""

    def select(self, queries: Rows, key: Rows, weights: Rows, indexer: Indexer) -> Rows:
        """Rotates, stores the keys, and selects for each token. Every rank gives the same rows, which it consumes."""

    def recur(self, qkv: Rows, steps: Rows, recurrence: Recurrence) -> Rows:
        """Runs the chunks' segments, and consumes `qkv`. `steps` ends with each head's b, if any, then each one's a."""

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def group_norm(self, x: Rows, norm: GroupNorm) -> Rows: ...

    def add(self, a: Rows, b: Rows) -> Rows: ...

    def scale(self, x: Rows, factor: float) -> Rows: ...

    def multiply(self, x: Rows, gate: Rows, activation: Activation | None = None) -> Rows:
        """`x * activation(gate)`. A gate with one column applies to the whole row."""

    def columns(self, x: Rows, kept: range) -> Rows: ...

    def join(self, a: Rows, b: Rows) -> Rows:
        """Side by side."""

    def reduce(self, partial: Rows) -> Rows:
        """The sum over the ranks. Consumes `partial`."""

    def keep_outputs(self, x: Rows) -> Rows:
        """Only the rows of the tokens that get logits."""

    def capture(self, x: Rows) -> None:
        """Keeps a copy of the rows that get logits, in steps that ask for hidden states."""

    def share(self, x: Rows) -> None:
        """Returns these rows, one for each token, from every step. A forward does so at most once, for a draft head."""


Forward = Callable[[Operations], Rows]  # the decoder's, which gives the logits


class Backend(Protocol):
    """Holds one rank's weights and caches, in the layout that its operations read."""

    weight_bytes: int

    def matrix(
        self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None, dtype: str | None = None
    ) -> Matrix:
        """Takes runs of rows, in order and in the model's dtype. The bias is float32.

        A matrix that is used only with `Projection.gives_float32` may have the `dtype` float32 instead.
        """

    def quantized_matrix(
        self,
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        bias: Array | None,
    ) -> Matrix: ...

    def read_rows(self, matrix: Matrix, rows: range) -> Array:
        """As `matrix` took them."""

    def read_blocks(self, matrix: Matrix, rows: range) -> Blocks:
        """As `quantized_matrix` took them."""

    def cache(self, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> Cache:
        """A token has a key and a value in each head, or one vector. In int8 or fp8, each has a scale."""

    def state(self, shape: tuple[int, ...]) -> State:
        """With Capacity.state_slots of that shape, in which any size may be 0."""


def place_pieces(planes: Sequence[Any], pieces: Iterable[Sequence[Array | None]]) -> Iterator[tuple[Any, Array]]:
    """Each array of these runs of rows, after the rows of its plane that are to hold it."""
    row = 0
    for piece in pieces:
        for plane, values in zip(planes, piece, strict=False):
            if values is not None:
                is_whole = isinstance(piece, Blocks) and values is piece.input_scales
                yield plane if is_whole else plane[row : row + len(values)], values
        row += len(cast(Array, piece[0]))
