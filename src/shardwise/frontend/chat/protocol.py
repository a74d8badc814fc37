"""All that is known of how one model converses, and what follows from it for one reply."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.escapes import Escaper, can_unescape
from shardwise.frontend.chat.format_detector import detect_format
from shardwise.frontend.chat.formats import ToolCallFormat, described_calls
from shardwise.frontend.chat.markers import ID, INDEX, KEY, MARKER, NAME, SPECIAL, SpecialTokens
from shardwise.frontend.chat.parser import Patterns, ReplyParser, State
from shardwise.frontend.chat.probe import CONTENT, KEYS, NAMES, NEXT, QUESTION, TOOLS, assistant, user
from shardwise.frontend.chat.reasoning_counter import ReasoningCounter
from shardwise.frontend.chat.response_template import ResponseTemplateParser
from shardwise.frontend.chat.template import Template
from shardwise.frontend.chat.tools import Tools, read_tools

_LONGEST_OPENING = 512  # characters of a prompt's end that can belong to the reply


class ChatProtocol:
    """`declared` is the tokenizer's response_template, if that belongs to this template."""

    def __init__(self, template: Template, declared: Mapping[str, Any] | None = None) -> None:
        self.template, self.declared, tokenizer = template, declared, template.tokenizer
        added = tokenizer.added_tokens_decoder
        special_ids = {each.content: token for token, each in added.items() if each.special}
        self.added = {each.content: token for token, each in added.items() if not each.special}
        self.special = SpecialTokens(special_ids, template.source + json.dumps(declared, ensure_ascii=False))
        self.form, self._probe = detect_format(template, self.special, [*special_ids, *self.added])
        self.history = self._probe.history
        self._plain = Patterns(self.form, self.special, has_tools=False)
        if declared:
            with explained("The tokenizer's response_template cannot be used", InvalidArgument):
                ResponseTemplateParser(declared, "", self.special, {}, True)
        # Markers that are one token stop the ranks. The others are found in the text.
        tokens = {each: self._token_of(each) for each in self.form.ends}
        self._end_ids = frozenset(token for token in tokens.values() if token is not None)
        self.stop_strings = tuple(each for each in tokens if each not in self.special.ids and each not in self.added)

    def end_ids(self, eos_ids: frozenset[int]) -> frozenset[int]:
        """A model's own may lack the end of a turn, or include the end of the reasoning."""
        closing = self.form.reasoning.closing if self.form.reasoning else ""
        return (eos_ids | self._end_ids) - {self.special.ids.get(closing, -1)}

    def _token_of(self, marker: str) -> int | None:
        tokenizer, text = self.template.tokenizer, self.special.spelled(marker)
        token = tokenizer.convert_tokens_to_ids(text)
        return int(token) if token is not None and tokenizer.convert_ids_to_tokens(token) == text else None

    @cached_property
    def markers(self) -> set[str]:
        """Those within a reply, spelled out."""
        form, calls = self.form, self.form.calls or described_calls(self.special)
        tags = [form.reasoning.opening.strip(), form.reasoning.closing] if form.reasoning else []
        around = [*tags, *form.content_openings, *form.content_closings, *calls.heads, calls.closing]
        declared = self.special.coded(json.dumps(self.declared, ensure_ascii=False))
        return set(map(self.special.spelled, [*tags, *MARKER.findall(" ".join([*around, declared]))]))

    @cached_property
    def escape(self) -> Escaper:
        """Only the tokens that give a chat its structure. Users add others to a model in order to type them."""
        tokenizer = self.template.tokenizer
        chat = [{"role": "system", "content": NEXT}, user(QUESTION), assistant()]
        written = [self._probe.whole(each) for each in (chat, chat[1:])]  # some tokens are put together
        named = map(str, (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token))
        known = self.special.coded(" ".join([self.template.source, *written, *named]))
        tokens = set(map(self.special.spelled, re.findall(SPECIAL, known)))
        return Escaper([each for each in tokens if each.strip()], self.markers, can_unescape(tokenizer))

    def shows_role(self, role: str, is_first: bool) -> bool:
        """Also if the template raises, since its own message is then the better one."""
        messages = ({"role": role, "content": word} for word in (CONTENT, NEXT))
        chats = ([each, user(QUESTION)] if is_first else [user(QUESTION), each] for each in messages)
        first, second = map(self._probe.whole, chats)
        return first != second or not first

    def patterns(self, has_tools: bool) -> Patterns:
        return self._with_tools if has_tools else self._plain

    @cached_property
    def _with_tools(self) -> Patterns:
        return Patterns(self.form, self.special, has_tools=True)

    @property
    def declares_calls(self) -> bool:
        return bool(self.declared and "tool_calls" in self.declared["fields"] and self.history.shows_tools)

    @cached_property
    def calls(self) -> ToolCallFormat | None:
        """The detected format, if it reads back other calls than it was detected from."""
        if self.form.calls is None or not self.history.shows_calls:
            return self.form.calls
        mixed: dict[str, Any] = {KEYS[0]: "a b", KEYS[1]: "1", KEYS[2]: 2}
        several = [mixed, {KEYS[1]: "c"}] if self.history.shows_all_calls else [mixed]
        return self.form.calls if self._reads_back(several) and self._reads_back([{}]) else None

    def _reads_back(self, arguments: Sequence[Mapping[str, Any]]) -> bool:
        tools = read_tools(TOOLS, "auto")
        parser = ReplyParser(self._with_tools, tools.by_name if tools else {}, "between", True)
        found = parser.add(self._probe.written(*arguments).removeprefix(self.form.header), "stop").calls
        wanted = [{"name": name, "arguments": each} for name, each in zip(NAMES, arguments, strict=False)]
        return [each["function"] for each in found] == wanted

    def call_format(self) -> ToolCallFormat:
        if self.calls is None and not self.declares_calls:
            raise InvalidArgument(
                "tools cannot be used: the chat template writes tool calls in a way that shardwise cannot read. "
                "Give another chat template, or a tokenizer with a response_template."
            )
        return self.calls or described_calls(self.special)

    def example_call(self) -> str:
        """For a template that does not tell the model of its tools."""
        calls = self.call_format()
        body, name = "<its arguments as a JSON object>", "<its name>"
        if members := calls.members:
            quote = members.quote or ""
            body = f"{members.opening}{KEY}{members.string.before}{quote}<value>{quote}{members.string.after}"
        elif calls.keys:
            body = f'{{"{calls.name_key}": {name}, "{calls.arguments_key}": <a JSON object>}}'
        elif calls.keys is not None:
            body = f"{{{name}: {body}}}"
        slots = str.maketrans({NAME: name, KEY: "<argument>", ID: "call00000", INDEX: "0"})
        return self.special.spelled((calls.heads[0] + body + calls.closing).translate(slots)).strip()

    def plan(self, prompt: str, continued: str | None, tools: Tools | None) -> "ReplyPlan":
        """`continued` is what the prompt has of the reply, if the chat ends with its start."""
        reasoning = self.form.reasoning
        state: State = "content" if continued else "between"
        end = self.special.coded(prompt[-len(continued or "") - _LONGEST_OPENING :]).rstrip()
        may_think = reasoning is not None and not continued
        if reasoning:
            own = end[-len(self.special.coded(continued or "")) - len(reasoning.opening) - 4 :]
            after_opening = own.rpartition(reasoning.opening.strip())[2] if reasoning.opening.strip() in own else None
            if after_opening is not None and (
                reasoning.closing not in after_opening if continued else not after_opening
            ):
                state = "reasoning"
            may_think &= not any(
                end.endswith(each.strip()) for each in (reasoning.closing, *self.form.content_openings)
            )
        return ReplyPlan(self, tools, state, may_think, bool(continued), prompt if self.declared else "")


@dataclass(frozen=True)
class ReplyPlan:
    protocol: ChatProtocol
    tools: Tools | None
    state: State  # that the prompt leaves the reply in
    may_think: bool
    is_continued: bool
    prompt: str = field(compare=False)  # only for a response_template
    shows_special: bool = False  # whether the special tokens that are no markers stay in the text
    follows_reasoning: bool = False  # the prompt ends with its closing marker

    @property
    def thinks(self) -> bool:
        return self.state == "reasoning" or self.may_think

    def answer_stops(self, stops: Sequence[str]) -> list[str]:
        """Those that end only the answer, and no reasoning or call. One with a marker in it is meant for any part."""
        protocol = self.protocol
        if not (self.tools or self.thinks or self.follows_reasoning or protocol.declared):
            return []
        markers = (*protocol.markers, *protocol.stop_strings)
        return [stop for stop in stops if not any(each in stop for each in markers)]

    def new_counter(self) -> ReasoningCounter | None:
        markers = self.protocol.form.reasoning
        if markers is None:  # with tools, the parser takes these tags even so
            return ReasoningCounter("</think>") if self.tools or self.protocol.declared else None
        return ReasoningCounter(markers.closing) if self.thinks else None

    def new_parser(self, is_bound: bool) -> ReplyParser | ResponseTemplateParser:
        """`is_bound` if a grammar, which spells the detected format, leaves the reply no free text."""
        protocol, tools = self.protocol, self.tools.by_name if self.tools else {}
        has_space = protocol.form.has_leading_space or self.follows_reasoning or (is_bound and self.thinks)
        trims = has_space and not self.is_continued
        if protocol.declared and not is_bound and (not tools or protocol.declares_calls):
            return ResponseTemplateParser(
                protocol.declared, self.prompt, protocol.special, tools, not self.is_continued, self.shows_special
            )
        return ReplyParser(protocol.patterns(bool(tools)), tools, self.state, trims, not is_bound, self.shows_special)
