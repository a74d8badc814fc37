"""The body of a request to /v1/messages, and the chat request that it stands for."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardwise.server import limits
from shardwise.server.api_error import ApiError
from shardwise.server.body_types import Listed, Loose, Strict, Typed
from shardwise.server.schemas import ChatRequest, Effort, SamplingRequest, Stops
from shardwise.server.transcript import Part, Transcript, image_part, text_part, unpacked

# Claude Code begins its system prompt with it. It changes in each request, so nothing would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Source(Typed):
    NEEDS: ClassVar = {"base64": ("media_type", "data"), "text": ("data",), "content": ("content",)}
    ADVICE: ClassVar = "Send the data itself, since the server fetches nothing."

    media_type: str = ""
    data: str = ""
    content: "str | Listed[Block]" = ""


class Block(Typed):
    NEEDS: ClassVar = {
        "text": ("text",),
        "image": ("source",),
        "document": ("source",),
        "search_result": ("content",),
        "thinking": (),
        "redacted_thinking": (),
        "tool_use": ("id", "name"),
        "tool_result": ("tool_use_id",),
        "tool_reference": ("tool_name",),
    }

    text: str = ""
    source: Source | str = ""
    title: str = ""
    context: str = ""
    citations: Any = None
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | Listed[Block]" = ""
    is_error: bool = False
    tool_name: str = ""


class Turn(Loose):
    role: Literal["user", "assistant", "system"]
    content: str | Listed[Block]


class Definition(Typed):
    """The model sees every tool from the start, so it needs none to search for them."""

    NEEDS: ClassVar = {
        "custom": ("name", "input_schema"),
        "tool_search_tool_bm25_20251119": (),
        "tool_search_tool_regex_20251119": (),
    }
    ADVICE: ClassVar = "The server has no tools of its own. Give a tool a name and an input_schema."

    name: str = Field(default="", min_length=1, max_length=256)
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    input_examples: Listed[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    @classmethod
    def default_type(cls, given: dict[str, Any]) -> str:
        return "custom"

    def as_tool(self) -> dict[str, Any]:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        described = {"name": self.name, "description": "\n".join(filter(None, [self.description, *examples]))}
        return {"type": "function", "function": described | {"parameters": self.input_schema, "strict": self.strict}}


class ToolChoice(Typed):
    NEEDS: ClassVar = {"auto": (), "any": (), "none": (), "tool": ("name",)}

    name: str = Field(default="", min_length=1, max_length=256)
    disable_parallel_tool_use: bool = False


class Thinking(Typed):
    NEEDS: ClassVar = {"enabled": (), "adaptive": (), "disabled": ()}

    budget_tokens: int | None = Field(default=None, ge=1)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Strict):
    """Only the one that changes nothing, which Claude Code sends."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class ContextManagement(Strict):
    edits: Listed[ContextEdit] = Field(default_factory=list)


class CountRequest(SamplingRequest):
    IGNORED: ClassVar = SamplingRequest.IGNORED | {
        *("betas", "cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"),
        *("user_profile_id", "workspace_id"),
    }

    messages: Annotated[list[Turn], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    system: str | Listed[Block] = ""
    tools: Annotated[list[Definition], Field(max_length=limits.TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: Stops | None = None

    def as_chat(self) -> ChatRequest:
        choice, wanted = self.tool_choice, self.output_config.format or self.output_format
        named = {"type": "function", "function": {"name": choice.name}}
        return self.translated(
            messages=self._messages(),
            tools=[each.as_tool() for each in self.tools if each.type == "custom"],
            tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
            enable_thinking=self.thinking.type != "disabled",
            thinking_token_budget=self.thinking.budget_tokens,
            reasoning_effort=self.output_config.effort,
            json_schema=wanted and wanted.schema_,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _messages(self) -> list[dict[str, Any]]:
        transcript, system = Transcript(), _parts(self.system, "system")
        if any(each["type"] != "text" for each in system):
            raise ApiError(400, "system takes only text.", "system")
        if texts := [text for each in system if (text := _BILLING_LINE.sub("", each["text"]))]:
            transcript.say("system", list(map(text_part, texts)))
        for index, turn in enumerate(self.messages):
            _add_turn(transcript, turn, f"messages.{index}.content")
        if not (messages := transcript.messages()):
            raise ApiError(400, "messages has no content.", "messages")
        return messages


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)


def _add_turn(transcript: Transcript, turn: Turn, path: str) -> None:
    blocks = [Block(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
    parts: list[Part] = []
    for index, block in enumerate(blocks):
        match turn.role, block.type:
            case "assistant", "thinking" | "redacted_thinking":
                transcript.think(block.thinking or unpacked(block.signature))
            case "assistant", "tool_use":
                transcript.call(block.id, block.name, block.input)
            case "user", "tool_result":
                result = _parts(block.content, f"{path}.{index}.content")
                transcript.answer(block.tool_use_id, [text_part("Error:")] * block.is_error + result)
            case _:
                parts += _parts_of(block, f"{path}.{index}")
    if parts := [each for each in parts if each.get("text") != ""]:
        transcript.say(turn.role, parts, joins=True)


def _parts(content: str | list[Block], path: str) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    return [part for index, block in enumerate(content) for part in _parts_of(block, f"{path}.{index}")]


def _parts_of(block: Block, path: str) -> list[Part]:
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        raise ApiError(400, f"{path}.citations is not supported.", f"{path}.citations")
    source = block.source
    about = [text_part(each) for each in (block.title, block.context, source) if each and isinstance(each, str)]
    match block.type, source:
        case "text", _:
            return [text_part(block.text)]
        case "tool_reference", _:
            return [text_part(f"The tool {block.tool_name} is available.")]
        case "search_result", _:
            return about + _parts(block.content, f"{path}.content")
        case "image", Source(type="base64", media_type=media_type, data=data):
            return [image_part(f"data:{media_type};base64,{data}")]
        case "document", Source(type="text" | "content", data=data, content=content):
            return about + _parts(content or data, f"{path}.source.content")
        case "image" | "document", _:
            raise ApiError(400, f"{path}.source must be an image in base64, or a document as text.", f"{path}.source")
    raise ApiError(400, f"{path}: a block of type {block.type} cannot stand here.", path)
