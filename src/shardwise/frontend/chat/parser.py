"""Splitting a reply into reasoning, content and tool calls while it arrives."""

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shardwise.frontend.chat.formats import BARE_CALLS, ReasoningMarkers, ReplyFormat, described_calls
from shardwise.frontend.chat.markers import (
    END,
    SPECIAL,
    Incomplete,
    NoCall,
    SpecialTokens,
    after_space,
    any_of,
    any_start_of,
    give_up_if_long,
    match,
    pattern,
    pieces,
    visible,
)
from shardwise.frontend.chat.tool_call_parser import Calls, ToolCallParser
from shardwise.frontend.chat.tools import CalledFunction, Tool, ToolCall

State = Literal["between", "reasoning", "content"]
_FENCE = rf"{pattern('```')}\w{{0,16}}\s{{0,64}}"
_SHORT = 256  # an undecided text is read again at each piece up to this length, and then only as it grows by a share


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, function: CalledFunction) -> None:
        # Mistral's templates take only ids of nine letters and digits.
        self.calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})


class Trimmer:
    """Passes on a field's text, and keeps back whitespace that may turn out to belong to a marker."""

    def __init__(self, trims_start: bool, keeps_indent: bool = False) -> None:
        self._trims, self._held, self.has_text = trims_start, "", False
        self._keeps_indent, self._trimmed = keeps_indent, ""

    def add(self, text: str, holds: bool = True) -> str:
        if self._trims:
            self._trimmed += text.removesuffix(text := text.lstrip())
            if text and self._keeps_indent and "\n" in self._trimmed:
                text = self._trimmed.rpartition("\n")[2] + text
        if not (kept := text.rstrip() if holds else text):
            self._held += text
            return ""
        shown, self._held, self._trims, self.has_text = self._held + kept, text[len(kept) :], False, True
        return shown

    def pause(self) -> None:
        """At a marker. Whitespace before it is kept only if the field goes on."""
        self._trims, self._trimmed, self._held = True, "", (self._held or "\n") * self.has_text

    def rest(self) -> str:
        return "" if self._trims else self._held


class Patterns:
    """Of one format, compiled once."""

    def __init__(self, form: ReplyFormat, special: SpecialTokens, has_tools: bool) -> None:
        self.form, self.special = form, special
        # Even where nothing names these tags, a call within them is only a mention.
        reasoning = form.reasoning or (
            ReasoningMarkers("<think>", "</think>") if has_tools else ReasoningMarkers("", "")
        )
        self.reasoning_opening, self.reasoning_closing = any_of([reasoning.opening]), any_of([reasoning.closing])
        self.content_opening = any_of(form.content_openings)
        self.skipped = any_of([form.joint, reasoning.closing])
        self.headers = any_of([reasoning.opening, form.joint, *form.content_openings])
        closings = [(pieces(each.strip())[0], each.strip()) for each in form.content_closings]
        self.content_closing = re.compile(
            "|".join(pattern(first.strip()) + any_start_of(whole[len(first) :]) for first, whole in closings) or "(?!)"
        )
        own = [form.calls, form.calls.without_arguments, form.calls.without_ids] if form.calls else []
        known = [*own, described_calls(special)]
        marked = [each for each in dict.fromkeys(known) if each and has_tools]
        self.marked = list(map(ToolCallParser, marked))
        self.bare = list(map(ToolCallParser, BARE_CALLS)) if has_tools else []
        self.fence = re.compile(_FENCE)
        self.closing_fence = re.compile(rf"\s*+{pattern('```')}")
        of_calls = [*(each.opening for each in self.marked), _FENCE, SPECIAL] if has_tools else []
        self.in_content = re.compile("|".join([*of_calls, self.content_closing.pattern]))

    def __deepcopy__(self, _: object) -> "Patterns":
        return self


class ReplyParser:
    """Takes coded text. Calls count only outside the reasoning, and text that is no valid call stays content."""

    def __init__(
        self,
        patterns: Patterns,
        tools: Mapping[str, Tool],
        state: State,
        trims_start: bool,
        keeps_indent: bool = True,
        shows_special: bool = False,
    ) -> None:
        self._patterns, self._tools, self._state, self._shows_special = patterns, tools, state, shows_special
        self._reasoning, self._content = Trimmer(True), Trimmer(trims_start, keeps_indent)
        self._is_prose = state == "content"  # whether the content has begun
        self._text, self._is_cut, self._delta = "", False, Delta()
        self._arrived, self._awaited = list[str](), 0  # since the text was last read, and how many more characters

    def add(self, text: str, finish_reason: str | None) -> Delta:
        self._arrived.append(text)
        self._awaited -= len(text)
        self._is_cut, self._delta, place = finish_reason == "length", Delta(), 0
        if self._awaited > 0 and not finish_reason:
            return self._delta
        self._text, self._arrived = "".join([self._text, *self._arrived, END * bool(finish_reason)]), []
        steps: dict[State, Callable[[int], int]] = {
            "between": self._between,
            "reasoning": self._in_reasoning,
            "content": self._in_content,
        }
        try:
            while place < len(self._text):
                try:
                    place = steps[self._state](place)
                except NoCall as no_call:
                    self._show(self._text[place : no_call.end])
                    self._state, place = "content", no_call.end
        except Incomplete:
            if finish_reason:  # a call that was never closed
                self._show(self._text[place:])
        self._text = self._text[place:]
        self._awaited = len(self._text) // 8 if len(self._text) > _SHORT else 0
        if finish_reason and not self._patterns.form.has_trailing_space:
            self._delta.content += self._content.rest()
        return self._delta

    def _between(self, place: int) -> int:
        patterns, text = self._patterns, self._text
        start = after_space(text, place)
        if end := self._calls(start, is_amid_text=self._is_prose):
            return end
        if found := match(patterns.content_opening, text, start):
            return self._enter("content", found.end())
        may_think = not self._is_prose or patterns.form.joint.strip()  # where each field is a message of its own
        if may_think and (found := match(patterns.reasoning_opening, text, start)):
            return self._enter("reasoning", found.end())
        if found := match(patterns.skipped, text, start) or match(patterns.content_closing, text, start):
            return self._enter("between", found.end())
        if self._is_cut and self._is_start_of_header(text[start:-1]):
            return len(text)
        self._state = "content"
        return place

    def _is_start_of_header(self, text: str) -> bool:
        return bool(re.match(SPECIAL, text) and self._patterns.headers.fullmatch(text))

    def _enter(self, state: State, place: int) -> int:
        self._content.pause()
        self._state = state
        return place

    def _in_reasoning(self, place: int) -> int:
        patterns, text = self._patterns, self._text
        if not self._reasoning.has_text and (
            again := match(patterns.reasoning_opening, text, after_space(text, place))
        ):
            return again.end()
        found = patterns.reasoning_closing.search(text, place)
        start = found.start() if found else len(text)
        if start > place:
            self._delta.reasoning += self._reasoning.add(self._visible(text[place:start]))
            return start
        closing = match(patterns.reasoning_closing, text, place)
        self._reasoning.pause()
        return self._enter("between", closing.end() if closing else place)

    def _in_content(self, place: int) -> int:
        patterns, text = self._patterns, self._text
        found = patterns.in_content.search(text, place)
        start = found.start() if found else len(text)
        if start == place:
            if end := self._calls(place, self._is_prose):
                return end
            if closing := match(patterns.content_closing, text, place):
                return self._enter("between", closing.end())
            start += 1
        self._show(text[place:start])
        return start

    def _show(self, coded: str) -> None:
        holds = bool(self._tools or self._patterns.form.has_trailing_space or self._patterns.form.content_closings)
        self._delta.content += self._content.add(self._visible(coded), holds)
        self._is_prose = self._is_prose or self._content.has_text

    def _visible(self, coded: str) -> str:
        return visible(self._patterns.special.spelled(coded) if self._shows_special else coded)

    def _calls(self, start: int, is_amid_text: bool) -> int | None:
        """Takes the calls that begin here, and returns their end."""
        if not self._tools or not (found := self._read(start, is_amid_text) or self._read_fenced(start, is_amid_text)):
            return None
        for call in found[0]:
            self._delta.add_call(self._tools[call["name"]].called_with(self._spelled(call["arguments"])))
        return self._enter("between", found[1])

    def _read(self, start: int, is_amid_text: bool) -> Calls | None:
        text, is_special = self._text, bool(re.match(SPECIAL, self._text[start]))
        tried = [(each, start) for each in self._patterns.marked if not is_amid_text or each.opens(text, start)]
        if is_special or not is_amid_text:
            tried += [
                (each, place)
                for each in self._patterns.bare
                if text[(place := after_space(text, start + is_special))] in "[{"
            ]
        for reader, place in tried:
            with contextlib.suppress(ValueError):
                calls, end = reader.read(text, place, self._tools, self._is_cut)
                if is_amid_text and reader.is_bare and text[after_space(text, end)] != END:
                    give_up_if_long(place, end)
                    continue  # with prose on both sides, it is a mention
                if is_special and place > start and re.match(SPECIAL, text[after_space(text, end)]):
                    end = after_space(text, end) + 1  # the token that closes the first
                return calls, end
        return None

    def _read_fenced(self, start: int, is_amid_text: bool) -> Calls | None:
        """With prose both before and after it, a fence is an example."""
        text, calls = self._text, list[CalledFunction]()
        if not (fence := match(self._patterns.fence, text, start)):
            return None
        end = fence.end()
        while not (closing := match(self._patterns.closing_fence, text, end)) and text[after_space(text, end)] != END:
            if not (found := self._read(after_space(text, end), is_amid_text=False)):
                return None
            calls += found[0]
            end = found[1]
        end = closing.end() if closing else end
        return (calls, end) if calls and (not is_amid_text or text[after_space(text, end)] in END + "`") else None

    def _spelled(self, value: Any) -> Any:
        """In an argument, a special token is text that the tool is to get."""
        if isinstance(value, dict):
            return {self._spelled(key): self._spelled(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._spelled, value))
        return visible(self._patterns.special.spelled(value)) if isinstance(value, str) else value
