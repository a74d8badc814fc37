"""From a chat and its options to the prompt's text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.escapes import with_marks_restored
from shardwise.frontend.chat.formats import ToolCallFormat
from shardwise.frontend.chat.history import Message, alternating, describe_tools, fitted
from shardwise.frontend.chat.markers import NAME_PATTERN
from shardwise.frontend.chat.parts import shaped
from shardwise.frontend.chat.protocol import ChatProtocol, ReplyPlan
from shardwise.frontend.chat.template import Template, find_template
from shardwise.frontend.chat.tools import Tools

_OF_ONE_CHAT = ("add_generation_prompt", "continue_final_message", "documents", "tools")  # they change no marker
_USUAL_ROLES = {"system", "user", "assistant", "tool"}
_LONGEST_SWITCH = 2048  # characters; a longer variable is text for the prompt
_KEPT_PROTOCOLS = 16


@dataclass(frozen=True)
class ChatOptions:
    template: object = None
    variables: Mapping[str, Any] | None = None
    tools: Tools | None = None
    reasoning: str | None = None  # all of the reply's; an empty one only closes what the template has opened


class ChatReader:
    """Of one tokenizer. `own_template` takes the place of the tokenizer's, as a processor's does."""

    def __init__(self, tokenizer: Any, own_template: str | None) -> None:
        self._tokenizer, self._own_template = tokenizer, own_template
        self._detected = lru_cache(_KEPT_PROTOCOLS)(self._detect)

    @property
    def has_template(self) -> bool:
        return bool(self._own_template or self._tokenizer.chat_template)

    def source(self, given: object, has_tools: bool) -> str:
        return find_template(self._tokenizer, self._own_template if given is None else given, has_tools)

    def protocol(self, options: ChatOptions) -> ChatProtocol:
        if not isinstance(options.variables, Mapping | None):
            raise InvalidArgument(f"chat_template_kwargs must be a dict, not {options.variables!r}.")
        variables = dict(options.variables or {})
        source = self.source(options.template, bool(options.tools or variables.get("tools")))
        switches = {k: v for k, v in variables.items() if k not in _OF_ONE_CHAT and str(k) in source}
        switches = {name: value for name, value in switches.items() if len(str(value)) <= _LONGEST_SWITCH}
        with explained("chat_template_kwargs cannot be used", InvalidArgument):
            return self._detected(source, json.dumps(switches, default=str), options.template is None)

    def _detect(self, source: str, variables: str, is_own: bool) -> ChatProtocol:
        declared = getattr(self._tokenizer, "response_template", None) if is_own else None
        return ChatProtocol(Template(self._tokenizer, source, json.loads(variables)), declared)


class Chat:
    """Messages whose parts have been read."""

    def __init__(self, protocol: ChatProtocol, messages: Sequence[Message], options: ChatOptions, name: str) -> None:
        self._protocol, self._tools, self._name = protocol, options.tools, name
        self._reasoning, self._has_closed_reasoning = options.reasoning, False
        if "developer" not in protocol.template.source:  # OpenAI's newer name
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        for role, is_first in {(each["role"], not index) for index, each in enumerate(messages)}:
            _check_role(protocol, role, is_first, name)
        history, variables, last = protocol.history, dict(options.variables or {}), messages[-1]
        shown, instruction = [each.shown for each in self._tools.by_name.values()] if self._tools else [], ""
        if shown and "tools" in variables:
            raise InvalidArgument("tools is given twice. Remove it from chat_template_kwargs.")
        if shown:
            _check_names(protocol.call_format(), [each["function"]["name"] for each in shown])
            if not (history.shows_tools and (history.shows_calls or protocol.declares_calls)):
                shown, instruction = [], describe_tools(shown, protocol.example_call())
        variables.setdefault("tools", shown or ([] if history.needs_tools else None))
        is_begun = last["role"] == "assistant" and not last.get("tool_calls")
        field = variables.setdefault("continue_final_message", is_begun and "add_generation_prompt" not in variables)
        variables.setdefault("add_generation_prompt", not field)
        self._variables, self._messages = variables, fitted(messages, history, name, instruction, protocol.escape)
        begun = shaped(self._messages[-1:])[0].get(field if isinstance(field, str) else "content")
        self._continued = begun if field and isinstance(begun, str) else None

    def render(self, hide_images: bool = False) -> str:
        def rendered(messages: list[Message]) -> str:
            as_parts = self._protocol.history.needs_parts
            text = self._protocol.template.render(shaped(messages, as_parts, hide_images), **self._variables)
            return self._with_reasoning(with_marks_restored(text, messages))

        with explained(f"{self._name} does not fit the chat template", InvalidArgument):
            try:
                return rendered(self._messages)
            except Exception:  # many templates take a system message only at the start, and roles only in turn
                merged = alternating(self._messages, keeps_first_system=True)
                if merged == self._messages:
                    raise
                return rendered(merged)

    def plan(self, prompt: str) -> ReplyPlan:
        if self._has_closed_reasoning:
            plan = self._protocol.plan(prompt, None, self._tools)
            return replace(plan, state="between", may_think=False, follows_reasoning=True)
        return self._protocol.plan(prompt, self._continued, self._tools)

    def _with_reasoning(self, prompt: str) -> str:
        protocol, markers = self._protocol, self._protocol.form.reasoning
        if markers is None or self._reasoning is None or (self._continued and not self._reasoning):
            return prompt
        plan = protocol.plan(prompt, self._continued, self._tools)
        if plan.state != "reasoning" and not (plan.may_think and self._reasoning):
            return prompt
        self._has_closed_reasoning = True
        opening = "" if plan.state == "reasoning" else protocol.special.spelled(markers.opening)
        text = protocol.escape({"role": "user", "content": self._reasoning})["content"]  # it may quote a token
        return f"{prompt}{opening}{text}{protocol.special.spelled(markers.closing)}"


def _check_role(protocol: ChatProtocol, role: str, is_first: bool, name: str) -> None:
    if role in _USUAL_ROLES:
        return
    if (meant := role.strip().lower()) in _USUAL_ROLES and not re.search(f"['\"]{role}['\"]", protocol.template.source):
        raise InvalidArgument(f"{name} has the role {role!r}, which the model does not know. Use {meant!r}.")
    if not protocol.shows_role(role, is_first):
        usual = ", ".join(sorted(_USUAL_ROLES))
        raise InvalidArgument(f"{name} has the role {role!r}, which the chat template leaves out. Use {usual}.")


def _check_names(calls: ToolCallFormat, names: Sequence[str]) -> None:
    for name in names if calls.keys is None else ():
        if not re.fullmatch(NAME_PATTERN, name):
            raise InvalidArgument(
                f"The model writes a tool's name unquoted, so {name!r} cannot be read. Use letters, digits, _ and -."
            )
