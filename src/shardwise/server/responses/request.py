"""The body of a request to /v1/responses, and the chat request that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardwise.server import limits
from shardwise.server.api_error import ApiError
from shardwise.server.body_types import Listed, Strict, Typed
from shardwise.server.responses.tools import Definition, Toolbox, function_name
from shardwise.server.schemas import ChatRequest, Effort, SamplingRequest, TopCount, Verbosity
from shardwise.server.transcript import Part, Transcript, image_part, text_part, unpacked

_Tools = Annotated[list[Definition], Field(max_length=limits.TOOLS, fail_fast=True)]


class Content(Typed):
    NEEDS: ClassVar = {
        **dict.fromkeys(["input_text", "output_text", "text", "reasoning_text", "summary_text"], ("text",)),
        "refusal": ("refusal",),
        "input_image": ("image_url",),
    }
    ADVICE: ClassVar = "Only text and inline images can be sent."

    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Item(Typed):
    NEEDS: ClassVar = {
        "message": ("role", "content"),
        "reasoning": (),
        "function_call": ("call_id", "name"),
        "custom_tool_call": ("call_id", "name"),
        "function_call_output": ("output",),
        "custom_tool_call_output": ("output",),
        "additional_tools": ("tools",),
        "item_reference": ("id",),
    }

    id: str = ""
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | Listed[Content] = ""
    summary: Listed[Content] = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: str | Listed[Content] = ""
    tools: _Tools = Field(default_factory=list)

    @classmethod
    def default_type(cls, given: dict[str, Any]) -> str:
        return "item_reference" if given.keys() == {"id"} else "message"

    def add_to(self, transcript: Transcript) -> None:
        match self.type:
            case "message":
                transcript.say(self.role, _parts(self.content))
            case "reasoning":
                texts = [each.get("text", "") for each in _parts(self.content or self.summary)]
                transcript.think("\n".join(texts) or unpacked(self.encrypted_content))
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                transcript.call(self.call_id, function_name(self.namespace, self.name), arguments)
            case "function_call_output" | "custom_tool_call_output":
                transcript.answer(self.call_id, _parts(self.output))


class ToolChoice(Typed):
    NEEDS: ClassVar = {
        **dict.fromkeys(["function", "custom", "namespace"], ("name",)),
        "allowed_tools": ("mode", "tools"),
    }

    name: str = Field(default="", min_length=1, max_length=120)
    namespace: str = Field(default="", max_length=120)
    mode: Literal["auto", "required"] = "required"
    tools: "Annotated[list[ToolChoice], Field(max_length=limits.TOOLS, fail_fast=True)]" = Field(default_factory=list)

    def as_allowed(self, toolbox: Toolbox) -> dict[str, Any]:
        names = set[str]()
        for each in self.tools if self.type == "allowed_tools" else [self]:
            within = toolbox.names_in(each.name) if each.type == "namespace" else []
            names.update(within or [function_name(each.namespace, each.name) or each.type])
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(Typed):
    NEEDS: ClassVar = {"text": (), "json_object": (), "json_schema": ("schema",)}

    name: str = ""
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class Text(Strict):
    format: TextFormat = TextFormat(type="text")
    verbosity: Verbosity | None = None


class Reasoning(Strict):
    NEUTRAL: ClassVar = {"context": ("auto", "all_turns"), "mode": ("standard",)}
    ALIASES: ClassVar = {"generate_summary": "summary"}

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponsesRequest(SamplingRequest):
    IGNORED: ClassVar = SamplingRequest.IGNORED | {
        *("client_metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("safety_identifier", "service_tier", "storage_routing", "stream_options"),
        "max_tool_calls",  # of the tools that a server runs
    }
    NEUTRAL: ClassVar = SamplingRequest.NEUTRAL | {"background": (False,), "context_management": ([],)}
    ALIASES: ClassVar = SamplingRequest.ALIASES | {"max_tokens": "max_output_tokens"}

    input: str | Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=256)
    store: bool = True
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: _Tools = Field(default_factory=list)
    tool_choice: ToolChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Listed[str] = Field(default_factory=list)
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def as_chat(self, items: Sequence[Item], toolbox: Toolbox) -> ChatRequest:
        transcript, choice, wanted = Transcript(), self.tool_choice, self.text.format
        if self.instructions:
            transcript.say("system", [text_part(self.instructions)])
        for item in items:
            item.add_to(transcript)
        if not (messages := transcript.messages()):
            raise ApiError(400, "input needs at least one message.", "input")
        schema = {"schema": wanted.schema_, "strict": wanted.strict} if wanted.type == "json_schema" else None
        return self.translated(
            messages=messages,
            add_generation_prompt=True,  # this API has no prefill
            tools=toolbox.functions(),
            tool_choice=choice if isinstance(choice, str) else choice.as_allowed(toolbox),
            response_format={"type": wanted.type, "json_schema": schema},
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
            logprobs=self.has_logprobs,
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _parts(content: str | list[Content]) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        image_part(each.image_url, "low" if each.detail == "low" else "auto")
        if each.type == "input_image"
        else text_part(each.text or each.refusal)
        for each in content
    ]
