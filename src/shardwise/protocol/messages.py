"""What the caller and the ranks tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardwise.backends.interface import Chunk
from shardwise.errors import ShardwiseError
from shardwise.protocol.draft_tree import Draft
from shardwise.protocol.images import Images
from shardwise.protocol.logit_bias import LogitBias
from shardwise.protocol.token_rules import TokenRules
from shardwise.tensors.dtypes import Array

Logprobs = dict[int, float]  # token id -> log-probability
FinishReason = Literal["stop", "length"]
# "states" are the hidden states and the logits. The answer to the last two is a Holding, which the request
# keeps until it is cancelled: computed, or left for the caller to fill.
Wants = Literal["tokens", "logits", "states", "next_logits", "cache", "room"]


@dataclass(frozen=True)
class Vocabulary:
    """What grammars need of the tokenizer. It is sent before the first request that has one."""

    tokenizer: str  # as JSON
    size: int
    eos: int


@dataclass(frozen=True)
class FreeReasoning:
    """A reply's reasoning, which its grammar does not bind."""

    opening: str | None  # a grammar of the start that makes it one; None if the prompt has opened it
    closing: bytes


@dataclass(frozen=True)
class Grammar:
    text: str  # for llguidance
    eos: int  # the token that follows a complete text
    opening: bytes | None = None  # a pattern; if given, the text is free, and only what follows each match is bound
    reasoning: FreeReasoning | None = None


GrammarOrder = Vocabulary | Grammar  # a grammar that comes by itself is compiled ahead of its requests


@dataclass(frozen=True)
class Tokenless:
    """The ids that have logits and no token, which are never sampled. It is sent before the first request."""

    ids: Array


SamplerOrder = GrammarOrder | Tokenless


@dataclass(frozen=True)
class SamplingMetadata:
    """SamplingParams with the defaults filled in, as far as they concern the ranks."""

    max_tokens: int = 0
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    logit_bias: LogitBias | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    rules: TokenRules | None = None
    decoder_start: int | None = None  # of an encoder-decoder: what penalties and rules see in place of the prompt


@dataclass(frozen=True)
class Embedded:
    """The start of a prompt, given as vectors. Its ids are NO_TOKEN."""

    digest: int  # of the vectors; positive
    count: int
    vectors: Array | None  # float32 [count, width]. If None, and they are no longer cached, the error is Evicted.


class Evicted(ShardwiseError):
    pass


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    sampling: SamplingMetadata
    index: int = 0  # among the samples of its prompt
    incremental: bool = False  # whether the caller wants each token at once, or only the first
    wants: Wants = "tokens"
    inputs: Mapping[str, Array] = field(default_factory=dict)  # more for the model's forward, such as an image's
    embedded: Embedded | None = None
    images: Images | None = None  # for the decoder
    is_continued: bool = False  # a longer prompt follows at once, so even its last, partial block is kept for reuse
    adapter: int = 0  # counted from 1 among the job's; 0 is none


@dataclass(frozen=True)
class Submit:
    requests: list[Request]
    call: int | None = None  # the batch is shared fairly between calls; by default, these are one


@dataclass(frozen=True)
class Pause:
    call: int
    is_paused: bool


@dataclass(frozen=True)
class Cancel:
    ids: list[int]
    are_filled: bool = False  # the room that they hold has their prompts' cache now


@dataclass(frozen=True)
class Query:
    """A question about the weights or the cache, which every rank of a replica answers between two steps."""

    id: int
    question: Any
    answers: tuple[Any, ...] = ()  # of the stages that it has passed


@dataclass(frozen=True)
class CompileSome:
    """A question to the process of XLA devices. The answer is the programs that are left to compile, and all."""


@dataclass
class Update:
    """What a request has produced since its last update."""

    id: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)  # any hidden states, then logits, for some more tokens
    answers: list[Any] = field(default_factory=list)  # to a Query, by rank
    finish_reason: FinishReason | None = None
    error: ShardwiseError | None = None
    drafted: int = 0
    accepted: int = 0
    cached_tokens: int = 0  # of the prompt, which the prefix cache had; only in a request's first update
    path: list[int] = field(default_factory=list)  # for the scheduler: the nodes of its draft that were accepted
    in_cache: int = 0  # and how many of those have their keys where they belong

    def extend(self, later: "Update") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.drafted += later.drafted
        self.accepted += later.accepted
        self.arrays, self.error = later.arrays, later.error


class Holding(NamedTuple):
    """Where a request's cache is."""

    tables: list[list[int]]
    state_slot: int  # NO_STATE if the model has no recurrent layers


class Load(NamedTuple):
    """Rank 0 reports it several times a second, and when it falls idle."""

    running: int = 0
    waiting: int = 0
    cache_used: float = 0.0  # a share; blocks that are only kept for reuse count as free
    sampled: int = 0  # tokens so far
    collective_seconds: float = 0.0


class Step(NamedTuple):
    """What rank 0 has scheduled. Every rank executes it."""

    chunks: list[Chunk]
    opened: list[Request]  # those that run for the first time
    closed: list[int]
    is_ahead: bool = False  # of the last step's results: a token of -1 - i is the one that it samples in row i
    drafts: Mapping[int, Draft] = {}  # by request; they follow its chunk
    admitted: Sequence[int] = ()  # the requests whose blocks are new
