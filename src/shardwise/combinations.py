"""The combinations of features that `LLM` refuses. The checks and docs/reference/combinations.md both read this.

A platform lists the options that its devices lack in `Platform.declined_options`.
"""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import Literal

from shardwise.errors import InvalidArgument

EAGLE_HEAD, MTP, EMBEDDINGS, STREAM = "an EAGLE head", 'draft="mtp"', "prompt embeddings", "stream"
STRUCTURES = ("json_schema", "regex", "choice", "grammar")
_RULING_OUT = ("min_tokens", "ignore_eos", "no_repeat_ngram_size", "bad_words")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_LEAVE_OUT = "Leave it out."
# What a model's spec `needs`, and a platform may lack.
LayerFeature = Literal[
    "latent attention",
    "attention sinks",
    "chunked attention",
    "gated attention",
    "keys as values",
    "norms over all heads",
    "queries scaled by position",
    "shared caches",
    "value norms",
    "multi-section rotary positions",
    "two-way attention within images",
    "recurrent state",
    "routers that are more than a softmax",
    "shared experts",
    "latent experts",
    "experts with biases",
    "an MLP beside experts",
]


def refuse(names: Sequence[str], reason: str, advice: str = "") -> None:
    """If there are any."""
    if names:
        raise InvalidArgument(f"{' and '.join(names)} cannot be used here: {reason}. {advice}".rstrip())


class Limit(Enum):
    """A situation, the options and calls that it excludes, the reason that the error gives, and what to do."""

    OWN_CODE = (
        "A model that runs [on transformers' code](models.md#other-language-models)",
        ("expert_parallel", "cache_split", "adapters", EAGLE_HEAD, MTP),
        "{why}",
        'It takes one merged adapter, and draft="ngram" or a draft model.',
    )
    CALLS_ON_OWN_CODE = (
        "The same",
        (EMBEDDINGS, "export_cache", "import_cache", "as_transformers()", "shardwise.compat.neuronx"),
        "that needs an optimized model family, and this model runs on transformers' code",
        "Open it with sw.load, whose generate is that of transformers.",
    )
    NO_PAGED_CACHE = (
        "The same, with [its own KV cache or none](models.md#routes)",
        ("pp", "draft", "draft_tokens", "kv_dtype", "attention", "state_slots", "num_beams"),
        "that needs a paged KV cache, and this model runs on {route}",
        "Leave it out, or open the model with sw.load, whose generate is that of transformers.",
    )
    ENCODER_DECODER = (
        "An encoder-decoder",
        ("logits", "prompt_logprobs"),
        "that is not for an encoder-decoder, whose prompt has no logits",
        "Use sw.load.",
    )
    NO_EXPERTS = (
        "A model without experts",
        ("expert_parallel",),
        "that needs a mixture of experts, and this model has none",
        _LEAVE_OUT,
    )
    NO_RECURRENT_LAYERS = (
        "A model without recurrent layers",
        ("state_slots",),
        "that needs recurrent layers, and this model has none",
        _LEAVE_OUT,
    )
    RANDOM_WEIGHTS = (
        "`random_weights`",
        ("adapter", "adapters"),
        "an adapter needs the model's own weights, and random_weights is given",
        "Leave one of them out.",
    )
    MERGING_BACKEND = (
        "A backend that only merges adapters (`xla`)",
        ("adapters",),
        "the {backend} backend cannot keep adapters apart from the weights",
        "Give one as adapter.",
    )
    UNMERGED_ADAPTER = (
        "A quantized checkpoint whose `adapter` [runs unmerged](models.md#adapters)",
        ("save",),
        "this quantized model runs its adapter unmerged, so that would be left out",
        "To merge the two, use `shardwise convert`.",
    )
    BEAMS = (
        "[Beam search](generation.md#beam-search)",
        (*_SAMPLING, "prompt_logprobs", *STRUCTURES, STREAM),
        "num_beams searches for the likeliest text, which is known only at the end",
        "Leave one of them out.",
    )
    STRUCTURED_OUTPUT = (
        "Structured output",
        _RULING_OUT,
        "together with {structure}, that could leave no token to choose",
        _LEAVE_OUT,
    )
    BOUND_TOOL_CALLS = (
        "A strict or required tool",
        ("regex", "choice", "grammar", *_RULING_OUT, "num_beams"),
        "a strict or required tool has a grammar of its own",
        _LEAVE_OUT,
    )
    PROMPT_EMBEDDINGS = (
        "Prompt embeddings",
        ("prompt_logprobs", "export_cache"),
        "that needs a prompt of text or ids, not of embeddings",
        "Give text or ids.",
    )
    IMAGES = (
        "A chat with images",
        ("export_cache",),
        "a cache file knows only token ids",
        "Export a chat without images.",
    )
    TWO_WAY_IMAGES = (
        "An image whose tokens attend to each other both ways (Gemma 3, the larger Gemma 4 models)",
        ("attention",),
        "{fault}",
        "Load the model without the attention option.",
    )

    def __init__(self, situation: str, excludes: tuple[str, ...], reason: str, advice: str) -> None:
        self.situation, self.excludes, self.reason, self.advice = situation, excludes, reason, advice

    def check(self, used: Collection[str], **details: object) -> None:
        """Call it in its situation. `details` fill in the reason."""
        refuse([name for name in self.excludes if name in used], self.reason.format(**details), self.advice)
