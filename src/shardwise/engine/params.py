"""Sampling options: as the user gives them, and with a model's defaults filled in."""

import json
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from shardwise.engine.messages import Grammar, Sampling
from shardwise.errors import (
    InvalidArgument,
    check_choice,
    check_integer,
    check_keywords,
    check_number,
    check_positive,
    explained,
    notice,
)

MAX_SAMPLES = 10_000
MAX_BEAMS = 256
MAX_LOGPROBS = 2048  # every rank builds a step's entries; logits() gives whole rows
_LOWEST_TEMPERATURE = 1e-30  # keeps logits / temperature finite

# Settings of generation_config.json that change transformers' output and not ours, with their neutral values.
_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "renormalize_logits": False,
}

# Options that beam search does not apply, with their neutral values.
_NOT_WITH_BEAMS = {
    "temperature": [0],
    "top_k": [0, -1],
    "top_p": [1],
    "min_p": [0],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "prompt_logprobs": [],
    "json_schema": [],
    "regex": [],
    "choice": [],
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. Options left as None come from generation_config.json."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    num_beams: int = 1
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None

    def __new__(cls, /, **options: Any) -> Self:
        check_keywords(options, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        optional: list[tuple[Any, ...]] = [
            ("max_tokens", check_integer, 1),
            ("min_tokens", check_integer, 0, self.max_tokens or math.inf),
            ("temperature", check_number, 0),
            ("top_k", check_integer, -1),
            ("top_p", check_positive, 1),
            ("min_p", check_number, 0, 1),
            ("seed", check_integer, -(2**63), 2**64 - 1),
            ("logprobs", check_integer, 0, MAX_LOGPROBS),
            ("prompt_logprobs", check_integer, 0, MAX_LOGPROBS),
            ("repetition_penalty", check_number, 1e-6, 1e6),
            ("length_penalty", check_number, -10, 10),
        ]
        checked = {
            name: check(name, getattr(self, name), *bounds)
            for name, check, *bounds in optional
            if getattr(self, name) is not None
        }
        checked["n"] = check_integer("n", self.n, 1, MAX_SAMPLES)
        checked["num_beams"] = check_integer("num_beams", self.num_beams, 1, MAX_BEAMS)
        for name in ("presence_penalty", "frequency_penalty"):
            checked[name] = check_number(name, getattr(self, name), -2, 2)
        check_choice("ignore_eos", self.ignore_eos, (True, False))
        if self.stop is not None:
            checked["stop"] = _stop_strings(self.stop)
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, Iterable):
                raise InvalidArgument(f"stop_token_ids must be a list of ids, not {self.stop_token_ids!r}.")
            checked["stop_token_ids"] = tuple(check_integer("A stop token id", each) for each in self.stop_token_ids)
        if self.logit_bias is not None:
            with explained("logit_bias must map token ids to numbers", InvalidArgument):
                checked["logit_bias"] = dict(map(_bias_entry, self.logit_bias.items()))
        vars(self).update(checked | self._checked_structure())  # plain numbers, and copies of the lists
        self._check_beams()

    def _check_beams(self) -> None:
        if not isinstance(self.early_stopping, bool | None):
            check_choice("early_stopping", str(self.early_stopping), (True, False, "never"))
        if self.num_beams == 1:
            for name in ("length_penalty", "early_stopping"):
                if getattr(self, name) is not None:
                    raise InvalidArgument(f"{name} is an option of beam search. Give num_beams above 1 with it.")
            return
        if self.n > self.num_beams:
            raise InvalidArgument(f"n is {self.n}, but {self.num_beams} beams give no more texts. Raise num_beams.")
        for name, neutral in _NOT_WITH_BEAMS.items():
            if getattr(self, name) not in (None, *neutral):
                raise InvalidArgument(f"{name} and num_beams cannot be used together.")

    def _checked_structure(self) -> dict[str, Any]:
        given = [name for name in ("json_schema", "regex", "choice") if getattr(self, name) is not None]
        given += [name for name in ("min_tokens", "ignore_eos") if given and getattr(self, name)]
        if len(given) > 1:
            raise InvalidArgument(f"{given[0]} and {given[1]} cannot be used together.")
        if self.json_schema is not None:
            with explained("json_schema must be a dict or its JSON", InvalidArgument):
                schema = json.loads(self.json_schema) if isinstance(self.json_schema, str) else self.json_schema
                return {"json_schema": json.dumps({**schema}, allow_nan=False)}
        if not isinstance(self.regex, str | None):
            raise InvalidArgument(f"regex must be a string, not {self.regex!r}.")
        if self.choice is None:
            return {}
        choice = tuple(self.choice) if isinstance(self.choice, Iterable) and not isinstance(self.choice, str) else ()
        if not choice or not all(isinstance(each, str) and each for each in choice):
            raise InvalidArgument(f"choice must be a list of strings, none of them empty, not {self.choice!r}.")
        return {"choice": choice}


@dataclass(frozen=True, kw_only=True)
class ToolParams(SamplingParams):
    """The text is free, and json_schema binds only what follows each match of this pattern."""

    opening: bytes


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(each, str) and each for each in strings):
        raise InvalidArgument(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return strings


def _bias_entry(entry: tuple[Any, Any]) -> tuple[int, float]:
    token, bias = entry
    token = check_integer("A token id in logit_bias", token)
    return token, -math.inf if bias == -math.inf else check_number("A bias in logit_bias", bias, -1e30, 1e30)


@dataclass(frozen=True)
class Beams:
    count: int
    returned: int
    length_penalty: float
    early_stopping: bool | Literal["never"]


@dataclass(frozen=True)
class Defaults:
    """A model's own generation settings."""

    params: SamplingParams
    eos_ids: frozenset[int]
    of_beams: Mapping[str, Any]  # checked only if a call uses them

    @classmethod
    def from_generation_config(cls, settings: Mapping[str, Any], other_eos: Iterable[Any]) -> Self:
        """`other_eos` are where else the end-of-sequence ids may be stated, best first."""
        settings = {name: value for name, value in settings.items() if value is not None}
        if ignored := [name for name, neutral in _NOT_APPLIED.items() if settings.get(name, neutral) != neutral]:
            notice(f"The model's generation config sets {', '.join(ignored)}, which shardwise does not apply.")
        try:
            params = SamplingParams(
                top_k=settings.get("top_k"),
                top_p=settings.get("top_p"),
                min_p=settings.get("min_p"),
                repetition_penalty=settings.get("repetition_penalty"),
                temperature=settings.get("temperature", 1.0) if settings.get("do_sample") else 0.0,
                min_tokens=settings.get("min_new_tokens"),
                stop=settings.get("stop_strings"),
            )
            eos: Any = next((ids for ids in (settings.get("eos_token_id"), *other_eos) if ids is not None), [])
            eos_ids = [check_integer("eos_token_id", each) for each in (eos if isinstance(eos, list) else [eos])]
        except InvalidArgument as error:
            raise InvalidArgument(f"In the model's generation_config.json: {error}") from None
        of_beams = {"length_penalty": 1.0, "early_stopping": False}
        return cls(params, frozenset(eos_ids), {name: settings.get(name, each) for name, each in of_beams.items()})

    def beams(self, given: SamplingParams) -> Beams:
        filled: Any = replace(given, **{name: v for name, v in self.of_beams.items() if getattr(given, name) is None})
        return Beams(given.num_beams, given.n, filled.length_penalty, filled.early_stopping)

    def stop_strings(self, given: SamplingParams) -> Sequence[str]:
        return (self.params.stop if given.stop is None else given.stop) or ()

    def resolve(self, given: SamplingParams, vocabulary: int, room: int, grammar: Grammar | None = None) -> Sampling:
        """`room` is how many tokens the context has left after the prompt."""

        def chosen(name: str, neutral: Any) -> Any:
            values = (getattr(given, name), getattr(self.params, name), neutral)
            return next(value for value in values if value is not None)

        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(given, name) or ():
                check_integer(f"A token id in {name}", token, 0, vocabulary - 1)
        for name in ("logprobs", "prompt_logprobs"):
            check_integer(name, getattr(given, name) or 0, 0, vocabulary)
        temperature, top_k = chosen("temperature", 0.0), chosen("top_k", 0)
        eos_ids = () if given.ignore_eos else self.eos_ids
        return Sampling(
            max_tokens=min(given.max_tokens or room, room),
            min_tokens=0 if grammar else chosen("min_tokens", 0),
            stop_ids=frozenset([*(given.stop_token_ids or ()), *eos_ids, *([grammar.eos] if grammar else [])]),
            temperature=temperature and max(temperature, _LOWEST_TEMPERATURE),
            top_k=top_k if 0 < top_k < vocabulary else 0,
            top_p=chosen("top_p", 1.0),
            min_p=chosen("min_p", 0.0),
            seed=chosen("seed", secrets.randbits(64)),
            logit_bias=dict(given.logit_bias or {}),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logprobs=given.logprobs,
            prompt_logprobs=given.prompt_logprobs,
            grammar=grammar,
        )


def params_for_each(prompts: int, params: object, options: Mapping[str, Any]) -> list[SamplingParams]:
    """One SamplingParams for each prompt, with the keyword options laid over it."""
    if params is None or isinstance(params, SamplingParams):
        return [replace(params or SamplingParams(), **options)] * prompts
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise InvalidArgument(f"sampling_params must be a SamplingParams or a list of them, not {params!r}.")
    if len(params) != prompts:
        raise InvalidArgument(f"There are {len(params)} SamplingParams for {prompts} prompts.")
    return [replace(each, **options) for each in params]
