"""Running a chat template, and fitting a chat to what that template can write."""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from shardwise.cli.finetune.conversation import Conversation
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.history import Message, with_calls_as_text
from shardwise.frontend.chat.parts import shaped
from shardwise.frontend.chat.probe import REASONING_FIELDS
from shardwise.frontend.chat.reader import ChatOptions, ChatReader

_QUESTION = {"role": "user", "content": "A question"}
_TOOL = {"name": "probe_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "probe0123", "type": "function", "function": {"name": "probe_tool", "arguments": {"probe_key": 1}}}
_DATE = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")


class _CallForm(NamedTuple):
    """Templates differ in what they expect of a message with tool calls."""

    null_content: bool
    string_arguments: bool

    def of(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = message["tool_calls"]
        if self.string_arguments:
            texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
            pairs = zip(calls, texts, strict=True)
            calls = [call | {"function": call["function"] | {"arguments": text}} for call, text in pairs]
        return message | {"content": message["content"] or (None if self.null_content else ""), "tool_calls": calls}


@dataclass(frozen=True)
class TrainingTemplate:
    tokenizer: Any
    source: str | None  # in place of the tokenizer's
    today: datetime  # some templates write the date, and a run that resumes later needs the same tokens
    notes: dict[str, None] = field(default_factory=dict)  # warnings, which the process that reads the data prints

    @property
    def exists(self) -> bool:
        return self.source is not None or bool(self.tokenizer.chat_template)

    @cached_property
    def special_tokens(self) -> tuple[str, ...]:
        return tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def fit(self, chat: Conversation) -> Conversation:
        if not self.exists:
            raise InvalidArgument('The model has no chat template. Give one as --chat-template, or use "text" lines.')
        chat = replace(chat, messages=list(map(self._with_readable_reasoning, chat.messages)))
        if not chat.uses_tools or self._call_form:
            return chat
        messages = with_calls_as_text(chat.messages, chat.tools, self._shows_system_beside_calls)
        # That kept only the role and the content of a message with calls.
        originals = (each for each in chat.messages if each["role"] == "assistant")
        messages = [next(originals) | each if each["role"] == "assistant" else each for each in messages]
        messages = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
        return replace(chat, messages=shaped(messages), tools=[])

    def write(self, chat: Conversation, messages: list[Message], asks_for_reply: bool = False) -> str:
        """`messages` take the place of the chat's own."""
        if chat.uses_tools and self._call_form:
            messages = list(map(self._call_form.of, messages))
        return self._run(chat, self._shaped(messages), asks_for_reply)

    def _with_readable_reasoning(self, message: Message) -> Message:
        """Data sets and templates each use one of several names for it."""
        text = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
        if not isinstance(text, str) or text.strip() in message["content"]:
            return message
        if any(message.get(name) for name in self._reasoning_fields):
            return message
        return message | dict.fromkeys(self._reasoning_fields[:1], text)

    @cached_property
    def _reasoning_fields(self) -> list[str]:
        """Those that the template writes."""
        written = []
        for name in REASONING_FIELDS:
            messages = self._shaped([_QUESTION, {"role": "assistant", "content": "A reply", name: "probe_thought"}])
            with contextlib.suppress(InvalidArgument):
                written += [name] * ("probe_thought" in self._run(Conversation([], [], {}), messages))
        return written

    def _run(self, chat: Conversation, messages: list[Message], asks_for_reply: bool = False) -> str:
        with explained("The chat does not fit the chat template", InvalidArgument):
            source = self.tokenizer.get_chat_template(self.source, chat.tools or None)
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=chat.tools or None,
                    chat_template=_DATE.sub(lambda call: repr(self.today.strftime(call[2])), source),
                    tokenize=False,
                    add_generation_prompt=asks_for_reply,
                    **chat.template_options,
                )
            )

    def _shaped(self, messages: list[Message]) -> list[Message]:
        return shaped(messages, as_lists=True) if self._needs_parts else messages

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of vision-language models may drop a content that is not a list."""
        with contextlib.suppress(InvalidArgument):
            return _QUESTION["content"] not in self._run(Conversation([], [], {}), [_QUESTION])
        return False

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """None if the template writes no calls."""
        chat = Conversation([], [{"type": "function", "function": _TOOL}], {})
        for form in itertools.starmap(_CallForm, itertools.product([False, True], repeat=2)):
            message = form.of({"role": "assistant", "content": "", "tool_calls": [_CALL]})
            with contextlib.suppress(InvalidArgument):
                text = self._run(chat, self._shaped([_QUESTION, message]))
                if "probe_key" in text and "{'probe_key'" not in text:  # which would be Python's notation
                    return form
        return None

    @cached_property
    def _shows_system_beside_calls(self) -> bool:
        self.note("The chat template has no tool calls, so they are written as the text that `shardwise serve` reads.")
        return ChatReader(self.tokenizer, None).protocol(ChatOptions(self.source)).history.shows_system
