"""Sampling options, as the user gives them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, Self

from shardwise.errors import (
    InvalidArgument,
    check_choice,
    check_integer,
    check_keywords,
    check_number,
    check_positive,
    explained,
)
from shardwise.protocol.logit_bias import LogitBias

MAX_SAMPLES = 10_000
MAX_BEAMS = 256
MAX_LOGPROBS = 2048  # every rank builds a step's entries; logits() gives whole rows
STRUCTURES = ("json_schema", "regex", "choice")
NOT_WITH_STRUCTURES = ("min_tokens", "ignore_eos", "no_repeat_ngram_size")  # they could leave no token to choose
_LONGEST_NGRAM = 256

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
    no_repeat_ngram_size: int | None = None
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
            ("no_repeat_ngram_size", check_integer, 0, _LONGEST_NGRAM),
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
            checked["stop_token_ids"] = tuple(check_integer("A stop token id", each, 0) for each in self.stop_token_ids)
        if self.logit_bias is not None:
            with explained("logit_bias must map token ids to numbers", InvalidArgument):
                checked["logit_bias"] = dict(map(_bias_entry, self.logit_bias.items()))
        vars(self).update(checked | self._checked_structure())  # plain numbers, and copies of the lists
        self._check_beams()

    @cached_property
    def _packed_bias(self) -> LogitBias | None:
        """One for all the prompts that have these parameters."""
        return LogitBias.of(self.logit_bias) if self.logit_bias else None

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
        given = [name for name in STRUCTURES if getattr(self, name) is not None]
        given += [name for name in NOT_WITH_STRUCTURES if given and getattr(self, name)]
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


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(each, str) and each for each in strings):
        raise InvalidArgument(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return strings


def _bias_entry(entry: tuple[Any, Any]) -> tuple[int, float]:
    token, bias = entry
    token = check_integer("A token id in logit_bias", token, 0, 2**31)
    return token, -math.inf if bias == -math.inf else check_number("A bias in logit_bias", bias, -1e30, 1e30)


def params_for_each(prompts: int, params: object, options: Mapping[str, Any]) -> list[SamplingParams]:
    """One SamplingParams for each prompt, with the keyword options laid over it."""
    if params is None or isinstance(params, SamplingParams):
        return [replace(params or SamplingParams(), **options)] * prompts
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise InvalidArgument(f"sampling_params must be a SamplingParams or a list of them, not {params!r}.")
    if len(params) != prompts:
        raise InvalidArgument(f"There are {len(params)} SamplingParams for {prompts} prompts.")
    changed = {key: replace(each, **options) for key, each in {id(each): each for each in params}.items()}
    return [changed[id(each)] for each in params]
