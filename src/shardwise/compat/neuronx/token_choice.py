"""How one sequence's next token is chosen, on the ranks or in the caller."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import NoRepeatNGramLogitsProcessor, TopPLogitsWarper

from shardwise.compat.neuronx.configs import GenerationConfig
from shardwise.errors import InvalidArgument, check_integer, check_positive
from shardwise.frontend.sampling_params import SamplingParams


@dataclass(frozen=True)
class TokenChoice:
    top_k: int | None = None
    top_p: float | None = 1.0
    temperature: float = 1.0
    top_p_min_tokens: int = 1
    no_repeat_ngram_size: int | None = None
    banned: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_integer("top_k", 1 if self.top_k is None else self.top_k, 1)
        check_positive("top_p", 1 if self.top_p is None else self.top_p, 1)
        check_positive("temperature", self.temperature)
        check_integer("top_p_min_tokens", self.top_p_min_tokens, 1)
        check_integer("no_repeat_ngram_size", self.no_repeat_ngram_size or 0, 0)

    @staticmethod
    def on_device(config: GenerationConfig, slot: int) -> "TokenChoice":
        def own(name: str) -> Any:
            value = getattr(config, name)
            if not isinstance(value, list):
                return value
            if not config.per_batch_line or slot >= len(value):
                raise InvalidArgument(
                    f"{name} is {value}. A list needs per_batch_line=True, and a value for sequence {slot} too."
                )
            return value[slot]

        if not config.do_sample:
            return TokenChoice(top_k=1)
        limits = [check_integer("top_k", each, 1) for each in (own("top_k"), config.global_top_k) if each is not None]
        temperature = 1.0 if config.temperature is None else own("temperature")
        return TokenChoice(min(limits, default=None), own("top_p"), temperature, own("top_p_min_tokens"))

    @property
    def needs_caller(self) -> bool:
        return bool(self.no_repeat_ngram_size) or self.top_p_min_tokens > 1

    def params(self, count: int, eos_ids: tuple[int, ...]) -> SamplingParams:
        """Every option that generation_config.json could set is given, since the old tool never read that file."""
        return SamplingParams(
            max_tokens=count,
            min_tokens=0,
            temperature=0 if self.top_k == 1 else self.temperature,
            top_k=self.top_k or 0,
            top_p=self.top_p or 1,
            min_p=0,
            repetition_penalty=1,
            no_repeat_ngram_size=0,
            logit_bias=dict.fromkeys(self.banned, -math.inf),
            seed=int(torch.randint(2**62, ())),  # so that torch.manual_seed repeats a sample
            stop=(),
            stop_token_ids=eos_ids,
            ignore_eos=True,
        )

    def allowed(self, prompt: list[int], logits: torch.Tensor) -> torch.Tensor:
        """The logits, with -inf for the tokens that are ruled out."""
        scores: Any = logits.index_fill(0, torch.tensor(self.banned, dtype=torch.long), -math.inf)[None]
        if self.no_repeat_ngram_size:
            ids: Any = torch.tensor([prompt])
            scores = NoRepeatNGramLogitsProcessor(self.no_repeat_ngram_size)(ids, scores)
        return torch.as_tensor(scores[0])

    def draw(self, scores: torch.Tensor) -> tuple[int, torch.Tensor]:
        """A token, and the probabilities of the `top_k` candidates, best first."""
        best, tokens = scores.topk(min(self.top_k or len(scores), len(scores)))
        kept: Any = best[None] / self.temperature
        if (self.top_p or 1) < 1:
            kept = TopPLogitsWarper(self.top_p or 1, min_tokens_to_keep=self.top_p_min_tokens)(kept, kept)
        probabilities = kept[0].softmax(-1)
        return int(tokens[probabilities.multinomial(1)]), probabilities
