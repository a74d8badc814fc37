"""Sampling options, as the user gives them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from shardwise.combinations import STRUCTURES, Limit
from shardwise.declarations import (
    Group,
    Option,
    check_fields,
    comma_separated,
    documented,
    instance_of,
    integer,
    keywords_of,
    number,
    positive,
)
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_keywords, check_number, explained

MAX_SAMPLES = 10_000
MAX_BEAMS = 256
MAX_LOGPROBS = 2048  # every rank builds a step's entries; logits() gives whole rows
_LONGEST_NGRAM = 256

# The options that some feature excludes, and the values beside None with which they have no effect.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["temperature", "min_p", "presence_penalty", "frequency_penalty"], (0,)),
    **dict.fromkeys(["min_tokens", "ignore_eos", "no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["top_p", "num_beams"], (1,)),
    **dict.fromkeys(["prompt_logprobs", *STRUCTURES], ()),
    "top_k": (0, -1),
    "bad_words": ((),),
}


def _check_strings(name: str, given: object) -> tuple[str, ...]:
    strings = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(each, str) and each for each in strings):
        raise InvalidArgument(f"{name} must be a string or a list of strings, none of them empty, not {given!r}.")
    return strings


def _check_stop_ids(_: str, ids: object) -> tuple[int, ...]:
    if not isinstance(ids, Iterable):
        raise InvalidArgument(f"stop_token_ids must be a list of ids, not {ids!r}.")
    return tuple(check_integer("A stop token id", each, 0) for each in ids)


def _check_bias(_: str, biases: Any) -> dict[int, float]:
    with explained("logit_bias must map token ids to numbers", InvalidArgument):
        return dict(map(_bias_entry, biases.items()))


def _bias_entry(entry: tuple[Any, Any]) -> tuple[int, float]:
    token, bias = entry
    token = check_integer("A token id in logit_bias", token, 0, 2**31)
    return token, -math.inf if bias == -math.inf else check_number("A bias in logit_bias", bias, -1e30, 1e30)


def _check_schema(_: str, schema: Any) -> str:
    with explained("json_schema must be a dict, its JSON, or a Pydantic model", InvalidArgument):
        if write := getattr(schema, "model_json_schema", None) or getattr(schema, "json_schema", None):
            schema = _closed(write())
        return json.dumps({**(json.loads(schema) if isinstance(schema, str) else schema)}, allow_nan=False)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic drops the keys that a class does not have, so the output need not spend tokens on any."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def _check_choices(_: str, given: object) -> tuple[str, ...]:
    choice = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else ()
    if not choice or not all(isinstance(each, str) and each for each in choice):
        raise InvalidArgument(f"choice must be a list of strings, none of them empty, not {given!r}.")
    return choice


def _check_early_stopping(name: str, value: object) -> object:
    return check_choice(name, value if isinstance(value, bool) else str(value), (True, False, "never"))


def _parse_bias(text: str) -> dict[int, Any]:
    return {int(token): bias for token, bias in json.loads(text).items()}


def _parse_early_stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


@documented
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How tokens are chosen, and when generation stops. The methods of `LLM` also take these as keywords.

    Most options that are left as None come from the model's generation_config.json.

    Example:
        ```python
        params = shardwise.SamplingParams(temperature=0.8, max_tokens=64, seed=1)
        llm.generate("Once upon a time", params)
        ```
    """

    max_tokens: Annotated[int | None, Option(Group.STOPPING, integer(1))] = None
    """The most tokens to generate. By default, as many as the context has room for."""
    min_tokens: Annotated[int | None, Option(Group.STOPPING, integer(0))] = None
    """Do not stop before this many tokens."""
    temperature: Annotated[float | None, Option(Group.SAMPLING, number(0))] = None
    """0 always picks the likeliest token, and higher values sample more freely. By default, the model's setting if
    it samples, or else 0."""
    top_k: Annotated[int | None, Option(Group.SAMPLING, integer(-1))] = None
    """Sample only from this many of the likeliest tokens. 0 or -1 turns it off.

    `top_k`, `top_p` and `min_p` apply in that order, after the temperature. Ties with the last token kept are kept.
    """
    top_p: Annotated[float | None, Option(Group.SAMPLING, positive(1))] = None
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    min_p: Annotated[float | None, Option(Group.SAMPLING, number(0, 1))] = None
    """Leave out tokens whose probability is below this fraction of the highest."""
    seed: Annotated[int | None, Option(Group.SAMPLING, integer(-(2**63), 2**64 - 1))] = None
    """Makes sampling repeatable. By default it is random."""
    n: Annotated[int, Option(Group.SAMPLING, integer(1, MAX_SAMPLES), flag=None)] = 1
    """How many completions to generate for each prompt, up to 10,000."""
    stop: Annotated[str | Sequence[str] | None, Option(Group.STOPPING, _check_strings, flag="repeated")] = None
    """One or more strings. The output ends just before the first of them to appear.

    A special token, such as `<|im_end|>`, works only as a whole stop string. In a chat, they end only the answer.
    """
    stop_token_ids: Annotated[
        Sequence[int] | None, Option(Group.STOPPING, _check_stop_ids, comma_separated(int), "ID,ID")
    ] = None
    """Token ids that end the output, besides the model's end-of-sequence ids."""
    ignore_eos: Annotated[bool, Option(Group.STOPPING)] = False
    """Go on past the model's end-of-sequence token."""
    skip_special_tokens: Annotated[bool, Option(Group.STOPPING, flag=None)] = True
    """False keeps special tokens in the text, but not the one that stops it, nor the markers of a chat's reply."""
    logprobs: Annotated[int | None, Option(Group.LOGPROBS, integer(0, MAX_LOGPROBS), flag=None)] = None
    """Return each new token's log-probability, and those of this many of the likeliest tokens, up to 2,048.

    They are the model's own, before bias, penalties, temperature and filters.
    """
    prompt_logprobs: Annotated[int | None, Option(Group.LOGPROBS, integer(0, MAX_LOGPROBS), flag=None)] = None
    """Like `logprobs`, for the tokens of the prompt."""
    logit_bias: Annotated[Mapping[int, float] | None, Option(Group.PENALTIES, _check_bias, _parse_bias, "JSON")] = None
    """A mapping from token id to a number that is added to that token's logit.

    `-math.inf` bans a token.
    """
    repetition_penalty: Annotated[float | None, Option(Group.PENALTIES, number(1e-6, 1e6))] = None
    """Above 1, it discourages tokens that are already in the prompt or the output, as in transformers.

    From 1e-6 to 1e6. By default, the model's setting, or 1.
    """
    no_repeat_ngram_size: Annotated[int | None, Option(Group.PENALTIES, integer(0, _LONGEST_NGRAM))] = None
    """Never repeat a run of this many tokens, up to 256, counting the prompt too. 0 turns it off."""
    bad_words: Annotated[str | Sequence[str] | None, Option(Group.PENALTIES, _check_strings, flag="repeated")] = None
    """Words or phrases to ban, each with and without a space before it.

    As in vLLM, it bans the tokens that the tokenizer gives for each. Another case, or other tokens that spell the
    same text, can still appear.
    """
    presence_penalty: Annotated[float, Option(Group.PENALTIES, number(-2, 2))] = 0.0
    """Subtracted from the logit of each token that is already in the output. From -2 to 2."""
    frequency_penalty: Annotated[float, Option(Group.PENALTIES, number(-2, 2))] = 0.0
    """Subtracted from a token's logit once for each time that it is in the output. From -2 to 2."""
    json_schema: Annotated[
        Mapping[str, Any] | str | type | None, Option(Group.STRUCTURE, _check_schema, metavar="JSON")
    ] = None
    """A JSON schema that the output must follow. The model does not see it, so describe it in the prompt too.

    In Python, it can also be a Pydantic model or `TypeAdapter`. Give at most one of `json_schema`, `regex`, `choice`
    and `grammar`. They need the `server` extra.
    """
    regex: Annotated[str | None, Option(Group.STRUCTURE, instance_of(str, "a string"))] = None
    """A regular expression that the whole output must match."""
    choice: Annotated[Sequence[str] | None, Option(Group.STRUCTURE, _check_choices, flag="repeated")] = None
    """The strings of which the output must be one."""
    grammar: Annotated[str | None, Option(Group.STRUCTURE, instance_of(str, "a string"))] = None
    """The text of a grammar that the output must follow: GBNF with a rule named root, or Lark with one named start."""
    num_beams: Annotated[int, Option(Group.BEAMS, integer(1, MAX_BEAMS))] = 1
    """Above 1, use beam search with this many beams, up to 256. The output comes only at the end.

    It must be at least `n`. It needs a paged KV cache, and cannot go with sampling or structured output.
    """
    length_penalty: Annotated[float | None, Option(Group.BEAMS, number(-10, 10))] = None
    """A beam's score is its log-probability divided by its length to this power. From -10 to 10.
    By default, the model's setting, or 1."""
    early_stopping: Annotated[
        bool | Literal["never"] | None, Option(Group.BEAMS, _check_early_stopping, _parse_early_stopping)
    ] = None
    """Once `num_beams` texts have ended: True stops, False goes on while a better one is likely, and "never" goes on
    while one is possible. By default, the model's setting, or False."""

    def __new__(cls, /, **options: Any) -> Self:
        check_keywords(options, keywords_of(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_fields(self)  # which leaves plain numbers, and copies of the lists
        if self.min_tokens and self.max_tokens:
            check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        given = [name for name in STRUCTURES if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidArgument(f"{given[0]} and {given[1]} cannot be used together.")
        if given:
            Limit.STRUCTURED_OUTPUT.check(options_in_use(self), structure=given[0])
        self._check_beams()

    def _check_beams(self) -> None:
        if self.num_beams == 1:
            for name in ("length_penalty", "early_stopping"):
                if getattr(self, name) is not None:
                    raise InvalidArgument(f"{name} is an option of beam search. Give num_beams above 1 with it.")
            return
        if self.n > self.num_beams:
            raise InvalidArgument(f"n is {self.n}, but {self.num_beams} beams give no more texts. Raise num_beams.")
        Limit.BEAMS.check(options_in_use(self))


def options_in_use(params: SamplingParams) -> list[str]:
    return [name for name, neutral in _NEUTRAL.items() if getattr(params, name) not in (None, *neutral)]


def params_for_each(prompts: int, params: object, options: Mapping[str, Any]) -> list[SamplingParams]:
    """One SamplingParams for each prompt, with the keyword options laid over it."""
    check_keywords(options, [*keywords_of(SamplingParams), "adapter"])  # the calls' own, for the hint
    if params is None or isinstance(params, SamplingParams):
        return [replace(params or SamplingParams(), **options)] * prompts
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise InvalidArgument(f"sampling_params must be a SamplingParams or a list of them, not {params!r}.")
    if len(params) != prompts:
        raise InvalidArgument(f"There are {len(params)} SamplingParams for {prompts} prompts.")
    changed = {key: replace(each, **options) for key, each in {id(each): each for each in params}.items()}
    return [changed[id(each)] for each in params]
