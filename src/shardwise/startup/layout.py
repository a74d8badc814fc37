"""A model laid out on devices: the plan, what each rank needs, and how large a cache then fits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwise.backends.cpu.packing import cache_bytes_per_token
from shardwise.backends.interface import BLOCK_TOKENS, Capacity
from shardwise.checkpoint.dtypes import STORAGE
from shardwise.checkpoint.quantized.codes import BLOCK
from shardwise.checkpoint.tensors import TensorSource
from shardwise.decoder.description import Description
from shardwise.decoder.planning import plan_decoder
from shardwise.decoder.quantizing import codings_of
from shardwise.engine.blocks import Reach, blocks_for
from shardwise.engine.drafts import Kind, Speculation, read_shape
from shardwise.engine.messages import Job
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.sharding.sizes import format_bytes
from shardwise.startup.devices import choose_backend
from shardwise.startup.options import Options

STEP_TOKENS = 512
STEP_OUTPUTS = 128
_GPU_STEP = (2048, 256)  # tokens and outputs
_DEFAULT_CACHE_TOKENS = 65_536  # or one whole context, if that is longer
_GPU_CACHE_TOKENS = 524_288  # a full batch of 2,048 each; a card's cache takes its memory at once
_LEAST_ALIGNED_WIDTH = 512
_LEAST_CONTEXT = 256  # a model that leaves less room than this counts as not fitting
# Python with NumPy, and with torch. On a card: the CUDA context, NCCL, cuBLAS, graphs and widened weights.
PROCESS_BYTES = {"cpu": 40_000_000, "reference": 250_000_000, "cuda": 1_000_000_000}
# As shares of the model's step for one token:
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.08, 0.01  # each further token
_DRAFT_OVERHEAD = 0.03  # a draft's step, beyond reading its weights
_MOST_ASKED_DRAFT_COST = 0.5  # so that a draft as large as the model still runs, if the user gave draft_tokens


class NotEnoughMemory(ShardwiseError):
    pass


@dataclass(frozen=True)
class Running:
    """What was settled for a language model."""

    devices: list[str]
    dtype: str
    backend: str
    vocabulary: int
    states: list[str]  # the names of the hidden states that a request can ask for
    parameters: int  # that the ranks read in all
    wanted_context: int
    context: int
    images: Any = None  # as PromptReader takes it
    embedding_width: int | None = None  # None where prompts cannot be given as vectors


@dataclass(frozen=True)
class Contents:
    """A decoder before it is laid out."""

    description: Description
    dtype: str
    quantize: str | None
    tensors: Mapping[str, TensorSource] | None = None  # None if they are random, or not fetched yet


@dataclass(frozen=True)
class Footprint:
    weights: int
    working: int
    cache_per_token: int

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.weights + other.weights, self.working + other.working, self.cache_per_token + other.cache_per_token
        )


@dataclass(frozen=True)
class CacheSize:
    tokens: int
    context: int  # the longest sequence: less than the layout's own if the cache is smaller
    capacity: Capacity


class Budget:
    """What the ranks need on their devices, on either path."""

    def __init__(self, dtype: str, devices: list[str], options: Options, context: int, limit: int | None) -> None:
        self.dtype, self.devices, self._options = dtype, devices, options
        self.footprints: list[Footprint] = []
        self.context = options.max_context or context
        self.step = (STEP_TOKENS, STEP_OUTPUTS)
        self.reach: Reach | None = None
        self._wanted_tokens = max(self.context, _DEFAULT_CACHE_TOKENS)
        if self.context > (limit or math.inf):
            raise InvalidArgument(f"max_context is {self.context}, but the model's positions end at {limit}.")

    def fit_cache(self, free_memory: Mapping[str, tuple[int, str]]) -> CacheSize:
        asked = self._options.kv_cache_tokens
        tokens = blocks_for(asked or self._wanted_tokens) * BLOCK_TOKENS
        ample = self.reach.least_blocks * BLOCK_TOKENS if self.reach else self.context  # for a sequence of any length
        least = tokens if asked else blocks_for(min(self.context, ample, _LEAST_CONTEXT)) * BLOCK_TOKENS
        for device in dict.fromkeys(self.devices):
            ranks = [each for each, own in zip(self.footprints, self.devices, strict=True) if own == device]
            weights, per_token = (sum(each.weights for each in ranks), sum(each.cache_per_token for each in ranks))
            fixed = weights + sum(each.working for each in ranks)
            free, owner = free_memory[device]
            room = int(free * self._options.memory_fraction) - fixed
            if room < least * per_token:
                needed = fixed + least * per_token
                raise NotEnoughMemory(
                    f"Not enough memory: the model needs {format_bytes(needed)} ({needed:,} bytes), of which "
                    f"{format_bytes(weights)} are weights and {format_bytes(least * per_token)} a "
                    f"cache of {least} tokens. {owner[0].upper()}{owner[1:]} leaves {format_bytes(free)} "
                    f"({free:,} bytes) free, and memory_fraction allows {self._options.memory_fraction:g} of that. "
                    "Free some memory, or use quantize, a 16-bit dtype, a lower kv_cache_tokens or more devices."
                )
            tokens = min(tokens, room // max(1, per_token * BLOCK_TOKENS) * BLOCK_TOKENS)
        context = self.context if tokens >= ample else min(self.context, tokens)
        capacity = Capacity(*self.step, blocks_for(tokens), context=context, sparsity=self._options.sparsity)
        return CacheSize(tokens, context, capacity)


class Layout(Budget):
    def __init__(self, model: Contents, devices: list[str], options: Options, draft: Contents | None = None) -> None:
        description, dtype, self._tensors = model.description, model.dtype, model.tensors
        codings = codings_of(description, model.tensors or {}, model.quantize)
        super().__init__(dtype, devices, options, description.context, description.context_limit)
        self.description, self.codings, self.backend = description, codings, choose_backend(options, devices)
        if self.backend == "cuda" and "cpu" not in devices:
            self.step = _GPU_STEP
            self._wanted_tokens = max(self.context, min(self.step[1] * self.context, _GPU_CACHE_TOKENS))
        self.kv_dtype = dtype if options.kv_dtype == "auto" else options.kv_dtype
        # A GPU reads rows several times as fast when they are aligned.
        is_in_blocks = codings or (self.backend == "cuda" and description.inner >= _LEAST_ALIGNED_WIDTH)
        self.plan = plan_decoder(description, options.shares_of(len(devices)), BLOCK if is_in_blocks else 1)
        self.draft = draft and Layout(draft, devices, replace(options, max_context=None))
        self.reach = None if draft else Reach.of(options.sparsity, description.window)
        parts, process = [self, self.draft] if self.draft else [self], Footprint(0, PROCESS_BYTES[self.backend], 0)
        self.footprints = [sum((part._footprint(rank) for part in parts), process) for rank in range(len(devices))]

    @property
    def parameters(self) -> int:
        """That the ranks read in all."""
        own = sum(map(self.plan.parameters_held, range(self.plan.ranks)))
        return own + (self.draft.parameters if self.draft else 0)

    def job(self, capacity: Capacity) -> Job:
        job = Job(self.description, self.plan, self._tensors, self.codings, self.dtype, self.kv_dtype, capacity)
        if self.draft:
            of_draft = replace(capacity, starts_as_zeros=bool(self.draft.description.eagle))
            job = replace(job, draft=replace(self.draft.job(of_draft), speculation=None))
        return replace(job, speculation=self._speculation())

    def _speculation(self) -> Speculation | None:
        if self._options.draft is None:
            return None
        kind: Kind = "ngram"
        asked, cost = self._options.draft_tokens, 0.0
        if self.draft:
            draft, head = self.draft.description, self.description.head_weight
            kind, read = "eagle" if draft.eagle else "model", self.draft._bytes_for_a_token()
            if draft.head_weight in draft.borrowed:
                read += self._bytes_of(head, self.plan.tensors[head].shape)
            cost = read / self._bytes_for_a_token() + _DRAFT_OVERHEAD
            cost = cost if asked is None else min(cost, _MOST_ASKED_DRAFT_COST)
        token_cost = _CPU_TOKEN_COST if "cpu" in self.devices else _GPU_TOKEN_COST
        return Speculation(kind, read_shape(asked, kind), cost, token_cost)

    def _bytes_for_a_token(self) -> float:
        """Of weights, that a step reads."""
        model = self.description
        shares = dict.fromkeys([model.embedding, model.position_table], 0.0) | {model.head_weight: 1.0}
        for layer in (layer for layer in model.layers if layer.router):
            weights = [each.weight for mlp in layer.mlps for each in (mlp.gate, mlp.up, mlp.down) if each]
            shares |= dict.fromkeys(weights, model.experts_per_token / len(layer.mlps))
        return sum(shares.get(name, 1) * self._bytes_of(name, each.shape) for name, each in self.plan.tensors.items())

    def _footprint(self, rank: int) -> Footprint:
        model = self.description
        heads, inner = (self.plan.attributes[rank][name] for name in ("heads", "inner"))
        kv_heads = sum(len(model.kv_heads_read_by(run)) for run in heads)
        widths = 5 * model.hidden + 3 * max(map(len, heads)) * model.head_dim + 2 * max(map(len, inner))
        if self.backend == "cuda":  # all of a token's experts run at once
            widths += model.experts_per_token * (model.hidden + max(map(len, inner)))
        if model.eagle:  # the features, before they are fused
            widths += model.eagle.fusion_inputs
        tokens, outputs = self.step
        copies = 6 if self.backend == "cuda" else 3  # of the logits; the device also holds the penalties' history
        words = len(self.plan.attributes[rank]["words"])
        return Footprint(
            weights=sum(self._bytes_of(name, each.local_shape(rank)) for name, each in self.plan.tensors.items()),
            working=4 * (tokens * widths + copies * outputs * words),
            cache_per_token=cache_bytes_per_token(kv_heads, model.head_dim, self.kv_dtype),
        )

    def _bytes_of(self, name: str, shape: tuple[int, ...]) -> int:
        if name in self.codings:
            return math.prod(shape) * self.codings[name].block_bytes // BLOCK
        return math.prod(shape) * (STORAGE[self.dtype].itemsize if len(shape) == 2 else 4)
