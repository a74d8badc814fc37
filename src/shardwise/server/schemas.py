"""The bodies of requests, after OpenAI's specification. A field that is not listed here is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardwise.combinations import STRUCTURES
from shardwise.declarations import keywords_of
from shardwise.errors import InvalidArgument, check_number, explained
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.server import limits, other_servers
from shardwise.server.api_error import ApiError
from shardwise.server.body_types import Listed, Strict

# Without fail_fast, each item of a long list would get an error of its own.
_Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Several = Field(min_length=1, max_length=limits.PROMPTS, fail_fast=True)
Texts = str | _Ids | Annotated[list[str], Several] | Annotated[list[_Ids], Several]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_AsManyAsTools = Field(max_length=limits.TOOLS, fail_fast=True)
Stops = Annotated[list[_Stop], Field(max_length=limits.STOP_STRINGS, fail_fast=True)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Effort = Annotated[str, Field(max_length=32)]
Verbosity = Literal["low", "medium", "high"]
# Options that beam search refuses, as a request asks for them.
_NOT_WITH_BEAMS = {"json_schema": "response_format", "prompt_logprobs": "echo and logprobs"}


class StreamOptions(Strict):
    IGNORED: ClassVar = frozenset(["include_obfuscation"])

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's place for it

    @property
    def enforced(self) -> dict[str, Any] | None:
        named = self.json_schema
        if self.schema_ is not None and self.type != "text" and not named:
            return self.schema_
        if (self.type == "json_schema") != (named is not None) or self.schema_ is not None:
            message = 'response_format takes json_schema if, and only if, its type is "json_schema".'
            raise ApiError(400, message, "response_format")
        if named:  # lenient: keywords that a grammar cannot hold, such as uniqueItems, are left out
            return named.schema_ if named.strict else {"x-guidance": {"lenient": True}} | named.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Strict):
    """vLLM's."""

    IGNORED: ClassVar = frozenset(["disable_any_whitespace", "disable_fallback"])
    NEUTRAL: ClassVar = {"disable_additional_properties": (False,)}

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Listed[str] | None = None
    grammar: str | None = None


class Function(Strict):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


class Tool(Strict):
    IGNORED: ClassVar = frozenset(["cache_control"])

    type: Literal["function"]
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], _AsManyAsTools]


class AllowedToolChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReasoningOptions(Strict):
    """OpenRouter's."""

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: int | None = Field(default=None, ge=0)


class ThinkingOptions(Strict):
    """DeepSeek's and GLM's, after Anthropic's."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(BaseModel):
    """Clients send a reply back with all that it had, so other fields are left to the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Listed[dict[str, Any]] | None = None
    tool_calls: Annotated[list[ToolCall], _AsManyAsTools] | None = None
    audio: None = None
    function_call: CalledFunction | None = None


class ModelRequest(Strict):
    IGNORED: ClassVar = other_servers.IGNORED

    model: str | None = None
    user: str | None = None


class SamplingRequest(ModelRequest):
    """What every API that generates takes."""

    ALIASES: ClassVar = other_servers.ALIASES
    NEUTRAL: ClassVar = other_servers.NEUTRAL

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    logit_bias: dict[str, Any] | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    # Beyond OpenAI's
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def translated(self, **fields: Any) -> "ChatRequest":
        try:
            return ChatRequest(**{name: getattr(self, name) for name in SamplingRequest.model_fields}, **fields)
        except ValidationError as error:  # as for more messages or tools than were given
            raise ApiError.invalid(error.errors(include_input=False)) from None


class GenerationRequest(SamplingRequest):
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    stop: _Stop | Stops | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Beyond OpenAI's
    min_tokens: int | None = None
    no_repeat_ngram_size: int | None = None
    bad_words: Annotated[list[_Stop], Field(max_length=limits.BAD_WORDS, fail_fast=True)] | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: Listed[str] | None = None
    grammar: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    num_beams: int = Field(1, ge=1, le=limits.BEAMS)
    length_penalty: float | None = None
    early_stopping: Literal[True, False, "never"] | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def sampling(self, **more: Any) -> SamplingParams:
        alike = GenerationRequest.model_fields.keys() & keywords_of(SamplingParams)
        options: dict[str, Any] = {name: getattr(self, name) for name in alike} | self._structure() | more
        for name, fields in _NOT_WITH_BEAMS.items():
            if self.num_beams > 1 and options.get(name) is not None:
                raise ApiError(400, f"num_beams cannot be used with {fields}.", "num_beams")
        if self.num_beams == 1 and self.length_penalty in (None, 1) and not self.early_stopping:
            options |= {"length_penalty": None, "early_stopping": None}  # vLLM's defaults, which some clients spell out
        with explained("logit_bias must map token ids to numbers", InvalidArgument):
            given = (self.logit_bias or {}).items()
            options["logit_bias"] = {int(token): check_number("A bias in logit_bias", bias) for token, bias in given}
        if self.top_p == 0:  # in OpenAI's range, and like a temperature of 0
            options |= {"top_p": None, "top_k": 1 if self.num_beams == 1 else self.top_k}
        options["stop"] = None if self.stop is None else self.stops
        return SamplingParams(**options)

    def _structure(self) -> dict[str, Any]:
        """The one constraint on the output, wherever the request has it."""
        inner = self.structured_outputs
        found = [
            *((name, name, getattr(self, name)) for name in STRUCTURES),
            *(("structured_outputs", name, getattr(inner, name)) for name in STRUCTURES),
            ("structured_outputs", "json_schema", {"type": "object"} if inner.json_object else None),
            ("response_format", "json_schema", self.response_format.enforced),
        ]
        found = [each for each in found if each[2] is not None]
        if len(found) > 1:
            raise ApiError(400, f"{found[0][0]} and {found[1][0]} both constrain the output. Give one.", found[1][0])
        for field, _, value in found:
            check_size(field, value)
        return {name: value for _, name, value in found}


class CompletionRequest(GenerationRequest):
    prompt: Texts
    max_tokens: int = Field(16, ge=-1)  # -1 is llama.cpp's for no limit
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest):
    IGNORED: ClassVar = GenerationRequest.IGNORED | {
        *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("safety_identifier", "service_tier", "store"),
    }
    NEUTRAL: ClassVar = GenerationRequest.NEUTRAL | {"max_tokens": (-1,), "thinking_token_budget": (-1,)}

    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    max_completion_tokens: int | None = Field(default=None, ge=1)
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], _AsManyAsTools] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], _AsManyAsTools] = Field(default_factory=list)
    function_call: Literal["none", "auto"] | Function | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    modalities: Listed[Literal["text"]] | None = None
    # Beyond OpenAI's
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0)
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingOptions | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    documents: Listed[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or self.reasoning.effort

    @property
    def budget(self) -> int | None:
        given = [self.thinking_token_budget, self.reasoning.max_tokens]
        given += [self.thinking.budget_tokens] if self.thinking else []
        return min((each for each in given if each is not None), default=None)

    @property
    def reasons(self) -> bool | None:
        """None leaves it to the chat template."""
        implied = [None if each is None else each not in ("none", 0) for each in (self.effort, self.budget)]
        implied += [self.thinking.type != "disabled"] if self.thinking else []
        given = [each for each in (self.enable_thinking, self.reasoning.enabled, *implied) if each is not None]
        return all(given) if given else None


def listed(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else list(texts)


def check_size(name: str, value: object) -> None:
    if (size := len(json.dumps(value))) > limits.SCHEMA_BYTES:
        raise ApiError(400, f"{name} has {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}.", name)
