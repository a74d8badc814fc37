"""Detecting how a model lays out a reply, by having its template write replies of known words."""

import contextlib
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardwise.errors import InvalidArgument
from shardwise.frontend.chat.formats import HistoryRules, ReasoningMarkers, ReplyFormat, ToolCallFormat, described_calls
from shardwise.frontend.chat.markers import MARKER, NAME, SpecialTokens, common_start, pieces
from shardwise.frontend.chat.probe import (
    ARGUMENTS,
    CONTENT,
    NEXT,
    QUESTION,
    REASONING,
    RESULT,
    SYSTEM,
    Message,
    Probe,
    assistant,
    user,
)
from shardwise.frontend.chat.template import Template
from shardwise.frontend.chat.tool_call_detector import body_span, detect_call_format, with_call_rules, with_slots

_THINKING = [{"enable_thinking": each, "thinking": each} for each in (True, False)]
_REASONING_CLOSING = re.compile(
    r"[<\[◁]/(?:\w+[:|])?(?:think|thinking|thought|reasoning)(?::\w+)?[>\]▷]", re.IGNORECASE
)
# gpt-oss orders and words a header in more ways than its template does.
_HARMONY = "<|channel|>commentary"
_HARMONY_CONTENT = [f"{_HARMONY}<|message|>", "<|channel|>final <|constrain|>json<|message|>"]
_HARMONY_HEADS = [
    f"{before} to=functions.{NAME}{after}{kind}<|message|>"
    for before in (_HARMONY, "<|channel|>analysis", "")
    for after in ("", _HARMONY)
    for kind in (" <|constrain|>json", " json", " code", "")
]


def detect_format(template: Template, special: SpecialTokens, added: Collection[str]) -> tuple[ReplyFormat, Probe]:
    """`added` are the tokenizer's added tokens."""
    probe = with_call_rules(_fitting_probe(Probe(template, special, HistoryRules())))
    return _FormatDetector(probe, added).reply_format(), probe


def _fitting_probe(probe: Probe) -> Probe:
    """With what the template needs of any chat."""

    def asked(each: Probe) -> list[str]:
        return [each.whole([user(word)], add_generation_prompt=True) for word in (QUESTION, NEXT)]

    probe = probe.with_rules(needs_tools=not any(asked(probe)) and any(asked(probe.with_rules(needs_tools=True))))
    as_text, as_parts = asked(probe), asked(probe.with_rules(needs_parts=True))
    if as_text[0] == as_text[1] and as_parts[0] != as_parts[1]:
        probe = probe.with_rules(needs_parts=True)
    elif as_text[0] and as_text[0] == as_text[1]:
        raise InvalidArgument("The chat template leaves out the messages. Give another as chat_template.")
    if not probe.after_question(assistant()) and probe.with_rules(needs_reasoning=True).after_question(assistant()):
        probe = probe.with_rules(needs_reasoning=True)
    if not any(asked(probe)):  # it needs more than we know
        return probe
    systems = [{"role": "system", "content": word} for word in (SYSTEM, NEXT)]
    first = {probe.whole([each, user(QUESTION)]) for each in systems}
    later = {probe.whole([user(QUESTION), assistant(), each, user(QUESTION)]) for each in systems}
    begun = {probe.whole([each, user(QUESTION), assistant()]) for each in systems}
    return probe.with_rules(
        shows_system=len(first) > 1, shows_later_system=len(later) > 1, shows_system_in_any_turn=len(begun) > 1
    )


class _FormatDetector:
    def __init__(self, probe: Probe, added: Collection[str]) -> None:
        self._probe, self._added = probe, added
        prompts = [probe.after_question(add_generation_prompt=True, **each) for each in ({}, *_THINKING)]
        self._prompts = [each for each in prompts if each[:1] == prompts[0][:1]]  # some add a word to the question
        self._plain, self._earlier = probe.after_question(assistant()), probe.after_question(assistant(), user(NEXT))
        as_parts = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": CONTENT}]
        thinking: tuple[tuple[Message, dict[str, bool]], ...] = (
            (assistant(reasoning=REASONING), {}),
            (assistant(reasoning=REASONING), _THINKING[0]),
            (assistant(as_parts), {}),
        )
        texts = [probe.after_question(message, **options) for message, options in thinking]
        shown = (each for each in texts if re.search(f"{REASONING}.+{CONTENT}", each, re.DOTALL))
        self._thinking = next((each for each in shown if not re.search(f"['\"]{REASONING}", each)), "")
        self._thinking_call = probe.written(ARGUMENTS, reasoning=REASONING) if probe.history.shows_calls else ""
        # What precedes every reply: the end of the question, and the assistant's name.
        replies = [each for each in (self._plain, self._earlier, self._thinking, self._thinking_call) if "zq" in each]
        self._header = common_start(*filter(None, self._prompts), *(each.partition("zq")[0] for each in replies))
        self._reasoning = self._written_reasoning() or self._named_reasoning()

    def reply_format(self) -> ReplyFormat:
        reasoning, calls = self._reasoning, self._call_format()
        before, shown, after = self._plain.partition(CONTENT)
        opening = self._opening(before) if shown else ""
        bridge = self._opening(self._thinking.partition(CONTENT)[0]) if self._thinking and reasoning else ""
        joint = bridge.removesuffix(opening) if opening.strip() and bridge.endswith(opening) else ""
        inner = [bridge, *([reasoning.opening, reasoning.closing] if reasoning else [])]
        if calls:
            inner += [*calls.heads[:2], calls.between or "", *_member_markers(calls)]
        inner_markers = set(MARKER.findall("".join(inner)))
        ends = self._ends(after, inner_markers)
        if calls and self._probe.history.shows_calls:
            ends += self._ends_of_call(calls, ends, inner_markers)
            outer = [*ends, *set(MARKER.findall(self._header)) - inner_markers]
            closing = _before_any(calls.closing, outer).rstrip()
            calls = replace(calls, closing=closing, without_arguments=self._without_arguments(calls, outer))
        closing = _before_any(after, ends) if ends else ""
        openings, closings = [opening, bridge], [closing] if MARKER.match(closing.lstrip()) else []
        for each in (None, REASONING) if self._probe.history.shows_calls else ():  # it may open otherwise before a call
            before, shown, _ = self._probe.written(ARGUMENTS, content=CONTENT, reasoning=each).partition(CONTENT)
            own = self._opening(before)
            is_reasoning = reasoning and before.rstrip().endswith(reasoning.opening.strip())
            openings += [own] if shown and opening.strip() and "zq" not in own and not is_reasoning else []
        if reasoning and joint.strip():  # the content is a message like the reasoning, and others may follow it
            closings.append(reasoning.closing)
        for word in ("response", "answer") if reasoning else ():  # a prompt asks for these, and the history has none
            if f"</{word}>" in self._probe.whole([user(QUESTION)], add_generation_prompt=True, **_THINKING[0]):
                openings.append(self._probe.special.coded(f"<{word}>"))
                closings.append(self._probe.special.coded(f"</{word}>"))
        if calls and self._probe.special.coded(_HARMONY) in calls.heads[0]:
            openings += map(self._probe.special.coded, _HARMONY_CONTENT)
            calls = replace(calls, heads=(*calls.heads, *map(self._probe.special.coded, _HARMONY_HEADS)))
        return ReplyFormat(
            self._header,
            reasoning,
            calls,
            tuple(dict.fromkeys(each for each in openings if each.strip())),
            tuple(dict.fromkeys(closings)),
            joint,
            has_leading_space=opening[-1:].isspace(),
            has_trailing_space=after[:1].isspace(),
            ends=tuple(dict.fromkeys(ends)),
        )

    def _opening(self, before: str) -> str:
        """Of a field, without the header or the reasoning before it."""
        if self._reasoning and self._reasoning.closing in (own := before.removeprefix(self._header)):
            return own.partition(self._reasoning.closing)[2]
        own = before.removeprefix(self._header)
        return own.removeprefix(self._reasoning.opening) if self._reasoning else own

    def _written_reasoning(self) -> ReasoningMarkers | None:
        before, found, after = (self._thinking or self._thinking_call).partition(REASONING)
        after = after.partition("zq")[0]
        closing = after[: marker.end()] if (marker := MARKER.search(after)) else after * bool(self._thinking)
        if not found or not closing.strip():
            return None
        opening = before.removeprefix(self._header)
        if not opening.strip():  # only the prompt has it
            opening = self._prompts[0].removeprefix(self._header).partition(closing.strip())[0]
        if not opening.strip() and closing.strip() in self._plain.removeprefix(self._header):
            opening = "".join(pieces(self._header)[-1:])
        return ReasoningMarkers(opening.lstrip(), closing.strip()) if opening.strip() else None

    def _named_reasoning(self) -> ReasoningMarkers | None:
        """Many templates leave reasoning out of the history, and only name their tags."""
        declared = getattr(self._probe.template.tokenizer, "response_template", None) or {}
        for name, field in declared.get("fields", {}).items():
            tags = [field.get("open"), field.get("close")]
            if re.match("think|reason", name) and all(isinstance(each, str) for each in tags):
                return ReasoningMarkers(*(self._probe.special.coded(each).strip() for each in tags))
        prompts = self._probe.special.spelled("".join(self._prompts)).replace("<", "</")
        if found := _REASONING_CLOSING.search(" ".join([self._probe.template.source, prompts, *self._added])):
            return ReasoningMarkers(*map(self._probe.special.coded, (found[0].replace("/", "", 1), found[0])))
        return None

    def _call_format(self) -> ToolCallFormat | None:
        if not self._probe.history.shows_calls:
            return described_calls(self._probe.special)
        try:
            form = detect_call_format(self._probe)
        except ValueError:
            return None
        heads = [self._opening(form.heads[0])] * 2  # the second follows the reasoning
        with contextlib.suppress(ValueError):
            heads[1] = with_slots(self._opening(self._thinking_call[: body_span(form, self._thinking_call, 0)[0]]))
        with contextlib.suppress(ValueError):
            text = self._probe.written(ARGUMENTS, content=CONTENT)
            if CONTENT in (before := text[: body_span(form, text, 0)[0]]):
                heads.append(with_slots(before.partition(CONTENT)[2]))
        return replace(form, heads=tuple(heads), follows_prose=len(heads) > 2)

    def _without_arguments(self, calls: ToolCallFormat, outer: Collection[str]) -> ToolCallFormat | None:
        if calls.keys is not None:
            return None
        after_name = _before_any(with_slots(self._probe.written({})).partition(NAME)[2], outer).rstrip()
        if "".join(calls.heads[0].partition(NAME)[2].split()) in "".join(after_name.split()):
            return None
        return ToolCallFormat(tuple(each.partition(NAME)[0] + NAME for each in calls.heads), after_name)

    def _ends(self, after: str, inner: Collection[str]) -> list[str]:
        """Of the last turn and of an earlier one, which may differ."""
        onward = self._earlier.partition(CONTENT)[2].partition(NEXT)[0] if NEXT in self._earlier else ""
        # Tags that are no tokens may only wrap the content.
        tokens = [each for each in MARKER.findall(after) if self._probe.special.spelled(each) in self._added]
        ends = [next((each for each in tokens if each not in inner), _end_in(after, inner))]
        ends.append("" if ends[0] and ends[0] in onward else _end_in(onward, inner))
        # What ends the question ends any turn.
        of_all = [each for each in MARKER.findall(self._header)[:1] if each in after and each not in inner]
        return of_all + [each for each in (ends[:1] if ends[0] and not MARKER.fullmatch(ends[1]) else ends) if each]

    def _ends_of_call(self, calls: ToolCallFormat, ends: Sequence[str], inner: Collection[str]) -> list[str]:
        """Some models end such a turn with a token of its own, or with the header of the tool's result."""
        text = self._probe.answered()
        with contextlib.suppress(ValueError):
            onward = text[body_span(calls, text, 0)[1] :].partition(RESULT)[0]
            if any(each in calls.closing + onward for each in ends):
                return []
            for each in (*MARKER.findall(calls.closing)[-1:], *MARKER.findall(onward.removeprefix(calls.closing))[:1]):
                if each not in inner and not self._probe.special.spelled(each).startswith(("</", "[/")):
                    return [each]
        return []


def _member_markers(calls: ToolCallFormat) -> list[str]:
    members = calls.members
    return [members.opening, members.string.before, members.string.after, members.quote or ""] if members else []


def _end_in(text: str, inner: Collection[str]) -> str:
    """The first marker that no reply has inside it. Without one, all of the text, if that could not be prose."""
    found = next((each for each in MARKER.finditer(text) if each[0] not in inner), None)
    if found and (MARKER.match(text.lstrip()) or not any(map(str.isalnum, text[: found.start()]))):
        return found[0]
    end = text.strip()
    if len(end) < 3 or MARKER.fullmatch(end):
        return ""
    return "\n" + end if text.startswith("\n") and end[0] not in "<[" else end


def _before_any(text: str, markers: Collection[str]) -> str:
    return text[: min((text.index(each) for each in markers if each in text), default=len(text))]
