"""Whatever tokens a grammar allows, the reply holds what was asked for."""

import json
import random

import jsonschema_rs
import numpy as np
import pytest

from shardwise.engine.sampling.grammar import Constraint
from shardwise.frontend.chat.constraints import ReplyGrammar
from shardwise.frontend.grammar_reader import GrammarReader
from shardwise.frontend.sampling_params import SamplingParams
from support.chats import NO_CALLS, PARAMETERS, STRICT, STYLES, TOOLS, Conversation, tokenizer_with

EACH_STYLE = pytest.mark.parametrize("style", [*STYLES, "none"])
ANSWER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
THOUGHTS = {"channels": "<|channel|>analysis<|message|>{}<|end|>", "parameter tags": "{}</think>"}
THOUGHTS |= {"name, then JSON": "{}</think>"}
MENTION = 'No <tool_call>{"name": 1'


class Walk:
    def __init__(self, style, has_markers=True):
        self.chat = Conversation(tokenizer := tokenizer_with(STYLES.get(style, NO_CALLS), has_markers))
        self.reader, self.random = GrammarReader(lambda _: tokenizer, len(tokenizer), lambda _: None), random.Random(0)
        self.thought = THOUGHTS.get(style, "<think>{}</think>").format(MENTION)

    def __call__(self, start, params=SamplingParams(), **options):  # noqa: B008
        """Says `start`, which must be allowed, and goes on at random for as long as the grammar binds."""
        plan, words = self.chat.read(**options).reply, range(len(self.chat.tokenizer))
        grammar, ends = self.reader.read(params, ReplyGrammar(plan, params)), plan.protocol.end_ids(frozenset([1]))
        constraint = Constraint(self.reader.prepared(), grammar, ends)
        ids = self.chat.tokenizer.encode(start, add_special_tokens=False)
        for token in ids:
            assert not constraint.ruled_out(words)[token]
            constraint = constraint.copy()
            constraint.accept(token)
        while (barred := constraint.ruled_out(words)).any() and barred[1]:
            ids.append(self.random.choice(np.flatnonzero(~barred).tolist()))
            constraint.accept(ids[-1])
        return self.chat.parsed(ids, grammar=grammar, **options)


def assert_valid(calls):
    for each in calls:
        jsonschema_rs.validate(PARAMETERS if each["name"] == "weather" else {"maxProperties": 0}, each["arguments"])


@EACH_STYLE
@pytest.mark.parametrize("has_markers", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_required_call_follows_a_free_thought(style, has_markers):
    walk = Walk(style, has_markers)
    thinks = has_markers or "think" in STYLES.get(style, "")
    for _ in range(5):
        thought, reply, calls = walk(walk.thought * thinks, tools=STRICT, choice="required")
        assert (thought, reply, len(calls)) == (MENTION if thinks else None, "", 1)
        assert_valid(calls)


@EACH_STYLE
def test_a_schema_beside_tools_gives_an_answer_or_a_call(style):
    walk, params = Walk(style), SamplingParams(json_schema=ANSWER)
    assert walk(walk.thought + '{"n"', params, tools=STRICT)[1] in ('{"n": 1}', '{"n": 2}')
    for _ in range(5):
        _, reply, calls = walk(walk.thought, params, tools=STRICT)
        assert len(calls) == 1 if not reply else json.loads(reply)["n"] in (1, 2)
        assert_valid(calls)


@pytest.mark.parametrize(
    ("style", "begun"),
    [
        ("tagged JSON", "So.<tool_call>\n{"),
        ("JSON list", "So.[CALLS][{"),
        ("bare JSON", '{"name"'),
        ("parameter tags", "So.<tool_call>\n<function=w"),
        ("key and value tags", "So.<use>w"),
        ("marker for quotes", "So.<|do|>call:w"),
        ("channels", "<|start|>assistant<|channel|>commentary to=functions.w"),
    ],
)
def test_a_strict_tool_binds_a_call_that_the_model_begins(style, begun):
    walk = Walk(style)
    for _ in range(5):
        thought, reply, calls = walk(walk.thought + begun, tools=STRICT)
        assert (thought, reply, bool(calls)) == (MENTION, "So." * begun.startswith("So."), True)
        assert_valid(calls)


def test_a_bracket_binds_only_before_the_name_of_a_strict_tool():
    walk = Walk("Python amid text")
    assert walk("It is [wet].", tools=STRICT) == (None, "It is [wet].", [])
    assert "days=" in walk("So.[weather(", tools=STRICT)[1]


def test_a_tool_that_is_not_strict_stays_free_beside_one_that_is():
    walk, said = Walk("parameter tags"), "</think><function=weather>\n<parameter=days>\n77\n</parameter>\n</function>"
    assert walk(said, tools=[TOOLS[0], STRICT[1]])[2] == [{"name": "weather", "arguments": {"days": 77}}]


@pytest.mark.parametrize("has_markers", [True, False])
def test_a_choice_needs_no_thought_but_may_follow_one(has_markers):
    walk, params = Walk("tagged JSON", has_markers), SamplingParams(choice=["<b>", "yes"])
    assert walk("<b", params, tools=None) == (None, "<b>", [])
    assert walk(walk.thought + "\n\ny", params, tools=None) == (MENTION, "yes", [])


@pytest.mark.parametrize("thinks", [True, False])
def test_channels_may_head_a_bound_call_as_the_model_does(thinks):
    walk, head = Walk("channels"), "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    said = f"{walk.thought}<|start|>assistant" * thinks + head
    assert walk(said, tools=STRICT, choice="required")[2][0]["name"] == "weather"
    assert walk(said, SamplingParams(json_schema=ANSWER), tools=STRICT)[2][0]["name"] == "weather"
