"""How a model's own code runs in the engine, as the check found it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Kind = Literal["paged", "recurrent", "own_cache", "uncached"]
_SUMMARIES: dict[Kind, str] = {
    "paged": "packed batches and paged attention",
    "recurrent": "packed batches, with a recurrent state for each sequence",
    "own_cache": "the model's own cache",
    "uncached": "no cache, so each token runs the whole text again",
}


@dataclass(frozen=True)
class AttentionLayer:
    """One call of transformers' attention interface in a forward. A module may make several."""

    module: str
    kv_heads: int
    head_dim: int  # of a key or a value, whichever is wider
    window: int | None
    is_window_aligned: bool


@dataclass(frozen=True)
class Mixer:
    """A module that mixes tokens through a state of a fixed size, which it keeps in the model's cache."""

    module: str
    argument: str | int  # that takes the cache
    cache_layers: tuple[int, ...]  # that it writes
    state_items: int


@dataclass(frozen=True)
class Layer:
    module: str
    outputs: int  # the length of the tuple that it returns, or 0 for a tensor
    token_shape: tuple[int, ...]  # of the first of those


@dataclass(frozen=True)
class Route:
    kind: Kind
    obstacle: str  # why no better one passed
    vocabulary: int
    # With the model's own cache, which requests with images use on any route:
    cache_field: str | None = None  # of its output
    cache_argument: str = ""  # of its forward
    cache_items_per_token: int = 0
    cache_items_per_sequence: int = 0
    interleaves: bool = False  # whether one sequence's forward may pause for another's
    uncached_tokens: tuple[int, ...] = ()  # a text with one runs with no cache, as RoBERTa's positions skip padding
    decoder_start: int | None = None  # of an encoder-decoder
    # On packed tokens:
    attention: tuple[AttentionLayer, ...] = ()
    mixers: tuple[Mixer, ...] = ()
    layers: tuple[Layer, ...] = ()  # those that run once, in order
    head: str | None = None
    ends_with_head: bool = False  # whose outputs are then the logits

    @property
    def is_packed(self) -> bool:
        return self.kind in ("paged", "recurrent")

    def __str__(self) -> str:
        return _SUMMARIES[self.kind] + f", because {self.obstacle}" * bool(self.obstacle)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Route":
        def listed(kind: Any, entries: Any) -> tuple[Any, ...]:
            return tuple(kind(*(tuple(v) if isinstance(v, list) else v for v in each.values())) for each in entries)

        kinds = {"attention": AttentionLayer, "mixers": Mixer, "layers": Layer}
        fields = fields | {name: listed(kind, fields[name]) for name, kind in kinds.items()}
        fields["uncached_tokens"] = tuple(fields["uncached_tokens"])
        return Route(**fields)
