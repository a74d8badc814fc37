"""What a mixer or a feed-forward states about itself. Nothing outside this folder and the families knows the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from shardwise.backends.cache_spec import CacheSpec
from shardwise.backends.interface import Operations, Projection, Rows
from shardwise.combinations import LayerFeature
from shardwise.models.splitter import Splitter
from shardwise.models.stacks import Stack
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, StateShape
from shardwise.sharding.ranges import Ranges

Shard = Mapping[str, range]  # the units that one rank was dealt, such as {"heads": range(4, 8)}


class CacheShape(NamedTuple):
    """Of one token's keys, and of its values, over all the ranks."""

    kv_heads: int
    head_dim: int
    parts: tuple[tuple[str, int], ...] = ()  # the names and widths of the vectors that a latent cache has instead

    @property
    def widths(self) -> dict[str, int]:
        return dict(self.parts) or {"key": self.head_dim, "value": self.head_dim}


class Sizing(NamedTuple):
    """What a shard's memory and work depend on, beyond its spec."""

    hidden: int
    kv_dtype: str
    spread: int  # as in Capacity
    experts_at_once: bool = False  # the backend runs all of a token's experts together


class Work(NamedTuple):
    bytes: float = 0  # that are read
    flops: float = 0


class DecodeStep(NamedTuple):
    tokens: float  # one for each request
    visible: int  # the cached tokens that each may see
    work_of: Callable[[Iterable[str]], Work]  # of these whole matrices, for one token


class Mixer(Protocol):
    """A loaded shard. The output projection is apart, since the last layer needs it for few of the tokens."""

    @property
    def output(self) -> Projection:
        """From the result of `mix` to this rank's partial sum."""

    def mix(self, ops: Operations, x: Rows) -> Rows: ...


class FeedForward(Protocol):
    """A loaded shard."""

    def forward(self, ops: Operations, x: Rows) -> Rows:
        """This rank's partial sum, [tokens, hidden]."""


@runtime_checkable
class Branches(Protocol):
    """A loaded feed-forward whose branches have norms of their own, so that it sums over the ranks by itself."""

    def total(self, ops: Operations, x: Rows, normed: Rows) -> Rows:
        """From the residual stream, before and after the layer's norm."""


class SublayerSpec(ABC):
    """A kind is a frozen dataclass of plain data, which the caller sends to the ranks."""

    @abstractmethod
    def check(self) -> None:
        """Raises a ShardwiseError for sizes that no model can have."""

    @abstractmethod
    def split(self, splitter: Splitter) -> list[Shard]:
        """Gives the splitter every tensor, with its shape and its ranges. Returns each rank's shard."""

    @property
    @abstractmethod
    def linears(self) -> Sequence[LinearSpec]:
        """Those that `quantize` rounds. Only they may be stored transposed."""

    @property
    def routed(self) -> Mapping[str, float]:
        """The weights that only some tokens read, each with its share of the tokens."""
        return {}

    @property
    def stacks(self) -> Mapping[str, Stack]:
        """The tensors in which transformers stacks some of its own."""
        return {}

    @property
    def unrounded(self) -> Collection[str]:
        """The tensors that it loads without rounding to the model's dtype. They are saved in float32."""
        return ()

    @property
    def needs(self) -> Set[LayerFeature]:
        """What not every platform has."""
        return frozenset()

    def with_biases(self, biases: Collection[str]) -> Self:
        """With those of an adapter's new biases for which it has a place. The others are refused."""
        return self

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The settings that decide its results, as JSON would hold them. Cache files store these."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """Its sizes, for the first line of `shardwise plan`."""

    @abstractmethod
    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        """A shard's sizes, by their titles in the table of `shardwise plan`."""

    @abstractmethod
    def activations(self, shard: Shard, sizing: Sizing) -> int:
        """The floats of working memory for each token of a step."""

    def work(self, shards: Sequence[Shard], sizing: Sizing, step: DecodeStep) -> Work:
        """Of the busiest rank, beyond the matrices that every token reads."""
        return Work()

    def all_reduces(self, sizing: Sizing) -> list[int]:
        """The width of each, beyond that of its result."""
        return []


class FeedForwardSpec(SublayerSpec):
    @abstractmethod
    def load(self, loader: WeightLoader, shard: Shard) -> FeedForward | Branches: ...


class MixerSpec(SublayerSpec):
    """The part of a layer in which tokens see each other."""

    @abstractmethod
    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> Mixer:
        """`loader.caches` has the cache of every layer that has a `cache_shape`, and `loader.states` their states."""

    @property
    @abstractmethod
    def most_ranks(self) -> int:
        """Any more would have nothing of it to do."""

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec()

    @property
    def cache_shape(self) -> CacheShape | None:
        """None if it keeps no keys and values of its own."""
        return None

    @property
    def depends_on(self) -> int | None:
        """An earlier layer that must be in its stage."""
        return None

    def cached_heads(self, shard: Shard, spread: int) -> range:
        """Those of its `cache_shape` that this rank keeps."""
        return range(0)

    def cache_bytes(self, shard: Shard, sizing: Sizing) -> int:
        """For each token that this rank keeps."""
        return 0

    @property
    def state_shapes(self) -> Mapping[str, StateShape]:
        """The recurrent states that it keeps for each sequence, by the names that they have in cache files."""
        return {}

    def held_states(self, shard: Shard) -> Mapping[str, Ranges]:
        """This rank's indices along the split axis of each. Several ranks may hold the same."""
        return {}

    @property
    def needs(self) -> Set[LayerFeature]:
        return {"recurrent state"} if self.state_shapes else frozenset()

    def gathered_floats(self, shard: Shard, tokens: int, scores: int) -> int:
        """Working memory on a backend that copies `tokens` out of the cache, and holds `scores` for each head."""
        return 0

    @property
    def short_length(self) -> int:
        """Past this length a sequence's cache must be computed again. 0 if there is no such length."""
        return 0
