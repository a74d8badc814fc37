"""The grammar of a reply: what is bound, and that the reasoning before it is free."""

import re
from collections.abc import Iterable

from shardwise.combinations import Limit
from shardwise.errors import InvalidArgument
from shardwise.frontend.chat.formats import ToolCallFormat
from shardwise.frontend.chat.lark import CallRules, Lark, answer_rule, trigger_of
from shardwise.frontend.chat.markers import NAME, is_distinct
from shardwise.frontend.chat.protocol import ReplyPlan
from shardwise.frontend.grammar_limits import check_schema
from shardwise.frontend.sampling_params import SamplingParams, options_in_use
from shardwise.protocol.messages import FreeReasoning


class ReplyGrammar:
    def __init__(self, plan: ReplyPlan, params: SamplingParams) -> None:
        self._plan, self._protocol, tools = plan, plan.protocol, plan.tools
        is_strict = bool(tools and any(each.is_strict for each in tools.by_name.values()))
        self.binds_calls = bool(tools and (tools.is_required or is_strict or params.json_schema is not None))
        if self.binds_calls:
            Limit.BOUND_TOOL_CALLS.check(options_in_use(params))

    def rules(self, answer: str | None) -> tuple[str, bytes | None]:
        """Lark, and the pattern after which it applies if the rest is free. `answer` is the rule for the content."""
        plan, protocol, lark = self._plan, self._protocol, self._new_lark()
        options = [] if answer is None else [answer if plan.is_continued else answer_rule(lark, protocol.form, answer)]
        has_space, opening = plan.may_think or plan.state == "reasoning" or bool(protocol.form.content_openings), None
        if self.binds_calls and plan.tools:
            calls, is_free = protocol.call_format(), not plan.tools.is_required and answer is None
            rules = CallRules(lark, calls, list(plan.tools.by_name.values()), not is_free)
            if is_free:
                opening = self._opening(trigger := trigger_of(calls), calls, plan.tools.by_name)
                options, has_space = [rules.after(trigger)], False
            else:
                options = [rules.required(protocol.form.joint), *([] if plan.tools.is_required else options)]
        for schema in lark.schemas:
            check_schema(schema)
        return lark.text(f"{lark.space() * has_space} {lark.one_of(options)}"), opening

    def _opening(self, trigger: str, calls: ToolCallFormat, names: Iterable[str]) -> bytes:
        def escaped(text: str) -> bytes:
            return re.escape(self._protocol.special.spelled(text).encode())

        if calls.keys is not None:
            named = rb"\s*(?=\{\s*" + escaped(f'"{calls.name_key}"') + b")"
            marked = escaped(trigger) + (rb"\s*(?=\{)" if is_distinct(trigger) else named)
            return marked + rb"|\A" + named if trigger else rb"\A" + named
        if not trigger:
            raise InvalidArgument("strict cannot be kept for this model, whose calls have no marker. Leave it out.")
        if is_distinct(trigger):
            return escaped(trigger)
        after_name = calls.heads[0].rpartition(NAME)[2][:1]
        return escaped(trigger) + b"(?=" + b"|".join(escaped(name + after_name) for name in names) + b")"

    @property
    def free_reasoning(self) -> FreeReasoning | None:
        plan, reasoning = self._plan, self._protocol.form.reasoning
        if reasoning is None or not (plan.may_think or plan.state == "reasoning"):
            return None
        lark = self._new_lark()
        opening = (
            None
            if plan.state == "reasoning"
            else lark.text(f"{lark.space()} {lark.spelled(reasoning.opening.strip())}")
        )
        return FreeReasoning(opening, self._protocol.special.spelled(reasoning.closing).encode())

    def _new_lark(self) -> Lark:
        return Lark(self._protocol.special, self._protocol.added)
