"""The bodies of requests, after OpenAI's specification. A field that is not listed here is refused by name."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from shardwise.declarations import keywords_of
from shardwise.errors import InvalidArgument, check_number, explained
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.server import limits
from shardwise.server.api_error import ApiError

# Without fail_fast, each item of a long list would get an error of its own.
_Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Several = Field(min_length=1, max_length=limits.PROMPTS, fail_fast=True)
_Texts = str | _Ids | Annotated[list[str], _Several] | Annotated[list[_Ids], _Several]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
# Options that beam search refuses, as a request asks for them.
_NOT_WITH_BEAMS = {"json_schema": "response_format", "prompt_logprobs": "echo and logprobs"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: Any) -> Any:
        """A null is absent, and 4.0 is 4. Of unknown fields one is enough, since each error takes its time."""
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = next((name for name, value in given.items() if name not in known and value is not None), None)
        kept = ((name, given[name]) for name in (*sorted(known), unknown) if given.get(name) is not None)
        return {name: int(each) if isinstance(each, float) and each.is_integer() else each for name, each in kept}


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(_Strict):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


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

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=limits.TOOLS, fail_fast=True)] | None = None
    audio: None = None
    function_call: None = None


class _Request(_Strict):
    model: str | None = None
    user: str | None = None


class EmbeddingRequest(_Request):
    input: _Texts
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"


class GenerationRequest(_Request):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.STOP_STRINGS, fail_fast=True)] | None = None
    logit_bias: dict[str, Any] | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Beyond OpenAI's
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] | None = None
    ignore_eos: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    num_beams: int = Field(1, ge=1, le=limits.BEAMS)
    length_penalty: float | None = None
    early_stopping: Literal[True, False, "never"] | None = None

    def sampling(self, **more: Any) -> SamplingParams:
        alike = (GenerationRequest.model_fields.keys() & keywords_of(SamplingParams)) - {"stop", "logit_bias"}
        options: dict[str, Any] = {name: getattr(self, name) for name in alike}
        options |= {"json_schema": self.format_schema} | more
        check_size("The schema", options["json_schema"])
        check_size("choice", options["choice"])
        for name, fields in _NOT_WITH_BEAMS.items():
            if self.num_beams > 1 and options.get(name) is not None:
                raise ApiError(400, f"num_beams cannot be used with {fields}.", "num_beams")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        with explained("logit_bias must map token ids to numbers", InvalidArgument):
            given = (self.logit_bias or {}).items()
            biases = {int(token): check_number("A bias in logit_bias", bias) for token, bias in given}
        if self.top_p == 0:  # in OpenAI's range, and like a temperature of 0
            options |= {"top_p": None, "top_k": 1 if self.num_beams == 1 else self.top_k}
        return SamplingParams(stop=None if stops is None else list(filter(None, stops)), logit_bias=biases, **options)

    @property
    def format_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(400, 'response_format takes json_schema if, and only if, its type is "json_schema".')
        if wanted.json_schema:
            return wanted.json_schema.schema_
        return {"type": "object"} if wanted.type == "json_object" else None


class CompletionRequest(GenerationRequest):
    prompt: _Texts
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, max_length=32)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    # These change no answer.
    metadata: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool = False


def listed(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else list(texts)


def check_size(name: str, value: object) -> None:
    if (size := len(json.dumps(value))) > limits.SCHEMA_BYTES:
        raise ApiError(400, f"{name} has {size:,} bytes, and the limit is {limits.SCHEMA_BYTES:,}.")
