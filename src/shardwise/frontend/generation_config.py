"""Filling in sampling options from a model's generation_config.json."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardwise.errors import InvalidArgument, check_integer, explained
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.logger import warn
from shardwise.protocol.messages import Grammar, SamplingMetadata
from shardwise.protocol.token_rules import TokenRules

_LOWEST_TEMPERATURE = 1e-30  # keeps logits / temperature finite
_OF_BEAMS = {"length_penalty": 1.0, "early_stopping": False}

# Settings of generation_config.json that change transformers' output and not ours, with their neutral values.
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "renormalize_logits": False,
}


@dataclass(frozen=True)
class GenerationDefaults:
    """A model's own generation settings."""

    params: SamplingParams
    eos_ids: frozenset[int]
    of_beams: Mapping[str, Any]  # checked only if a call uses them
    rules: TokenRules
    min_length: int  # of the prompt and the output
    decoder_start: int | None = None  # which an encoder-decoder's output follows, in place of the prompt

    @classmethod
    def from_generation_config(
        cls, settings: Mapping[str, Any], other_eos: Iterable[Any], decoder_start: int | None = None
    ) -> Self:
        """`other_eos` are where else the end-of-sequence ids may be stated, best first."""
        settings = {name: value for name, value in settings.items() if value is not None}
        first = None if decoder_start is None else settings.pop("forced_bos_token_id", None)
        if ignored := [name for name, neutral in _NOT_APPLIED.items() if settings.get(name, neutral) != neutral]:
            warn(f"The model's generation config sets {', '.join(ignored)}, which shardwise does not apply.")
        try:
            params = SamplingParams(
                top_k=settings.get("top_k"),
                top_p=settings.get("top_p"),
                min_p=settings.get("min_p"),
                repetition_penalty=settings.get("repetition_penalty"),
                no_repeat_ngram_size=settings.get("no_repeat_ngram_size"),
                temperature=settings.get("temperature", 1.0) if settings.get("do_sample") else 0.0,
                min_tokens=settings.get("min_new_tokens"),
                stop=settings.get("stop_strings"),
            )
            eos: Any = next((ids for ids in (settings.get("eos_token_id"), *other_eos) if ids is not None), [])
            eos_ids = [check_integer("eos_token_id", each) for each in (eos if isinstance(eos, list) else [eos])]
            min_length = check_integer("min_length", settings.get("min_length", 0))
            with explained("a list of banned or biased tokens cannot be read", InvalidArgument):
                rules = TokenRules.from_generation_config(settings, eos_ids, first)
        except InvalidArgument as error:
            raise InvalidArgument(f"In the model's generation_config.json: {error}") from None
        of_beams = {name: settings.get(name, each) for name, each in _OF_BEAMS.items()}
        return cls(params, frozenset(eos_ids), of_beams, rules, min_length, decoder_start)

    def without_rules(self) -> Self:
        return replace(self, rules=TokenRules())

    def for_beams(self, given: SamplingParams) -> SamplingParams:
        return replace(given, **{name: each for name, each in self.of_beams.items() if getattr(given, name) is None})

    def stop_strings(self, given: SamplingParams) -> Sequence[str]:
        return (self.params.stop if given.stop is None else given.stop) or ()

    def resolve(
        self, given: SamplingParams, vocabulary: int, context: int, prompt_length: int, grammar: Grammar | None
    ) -> SamplingMetadata:
        """All but `logit_bias`, which is packed once for many requests."""

        def chosen(name: str, neutral: Any) -> Any:
            values = (getattr(given, name), getattr(self.params, name), neutral)
            return next(value for value in values if value is not None)

        check_integer("A token id in stop_token_ids", max(given.stop_token_ids or [0]), 0, vocabulary - 1)
        for name in ("logprobs", "prompt_logprobs"):
            check_integer(name, getattr(given, name) or 0, 0, vocabulary)
        temperature, top_k = chosen("temperature", 0.0), chosen("top_k", 0)
        eos_ids, room = () if given.ignore_eos else self.eos_ids, context - prompt_length
        rules = replace(self.rules, no_repeat_ngram_size=chosen("no_repeat_ngram_size", 0))
        earlier = prompt_length if self.decoder_start is None else 1
        return SamplingMetadata(
            max_tokens=min(given.max_tokens or room, room),
            min_tokens=0 if grammar else chosen("min_tokens", max(0, self.min_length - earlier)),
            stop_ids=frozenset([*(given.stop_token_ids or ()), *eos_ids, *([grammar.eos] if grammar else [])]),
            temperature=temperature and max(temperature, _LOWEST_TEMPERATURE),
            top_k=top_k if 0 < top_k < vocabulary else 0,
            top_p=chosen("top_p", 1.0),
            min_p=chosen("min_p", 0.0),
            seed=chosen("seed", secrets.randbits(64)),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logprobs=given.logprobs,
            prompt_logprobs=given.prompt_logprobs,
            grammar=grammar,
            decoder_start=self.decoder_start,
            rules=rules if rules and not grammar else None,
        )
