"""Replies come back as the message that the template would write them for."""

import json

import pytest

from shardwise.frontend.chat.reader import ChatOptions
from support import tokenizers
from support.chats import ASK, NO_CALLS, STYLES, UNREADABLE, Conversation, talk, tokenizer_with, written

THOUGHT, REPLY = "So 1 < 2.\nAsk weather?", "It is [fine] é, `so`."
WEATHER = {
    "name": "weather",
    "arguments": {"city": 'A "b" <c>\n {é}', "days": 3, "exact": True, "tags": ["a", "12"], "zip": "12"},
}
CLOCK = {"name": "clock.now", "arguments": {}}
SHORT = {"name": "weather", "arguments": {"city": "Rome"}}
CALL = json.dumps(SHORT)


@pytest.mark.parametrize("every_size", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("has_markers", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("style", STYLES)
def test_a_message_survives_its_template_in_pieces(style, has_markers, every_size):
    chat, both = talk(style, has_markers), [WEATHER] if style in ("bare JSON", "channels") else [WEATHER, CLOCK]
    for thought, reply, calls in [(THOUGHT, REPLY, both), (THOUGHT, REPLY, []), (None, "", [CLOCK]), (None, REPLY, [])]:
        text = written(chat, thought, reply, calls)
        wanted = (thought if THOUGHT in text else None, reply if REPLY in text else "", calls)
        assert wanted[0] or not thought or "think" not in STYLES[style]
        for size in range(1, len(text)) if every_size else (1, 7, 999):
            assert chat.parsed(text, size) == wanted


@pytest.mark.parametrize(
    ("style", "said", "reply", "calls"),
    [
        ("tagged JSON", f"```json\n{CALL}\n```", "", [SHORT]),
        ("tagged JSON", f"I will.\n```\n<tool_call>{CALL}</tool_call>\n```", "I will.", [SHORT]),
        ("tagged JSON", f"<tool_call>\n```json\n{CALL}\n```\n</tool_call> Done.", "Done.", [SHORT]),
        ("tagged JSON", '<tool_call>{"name": "clock.now"}</tool_call>', "", [CLOCK]),
        ("tagged JSON", f"<tool_call>{json.dumps(SHORT | {'arguments': json.dumps(SHORT['arguments'])})}", "", [SHORT]),
        ("tagged JSON", json.dumps({"type": "function", **SHORT}, indent=2), "", [SHORT]),
        ("JSON list", f"Sure.[CALLS] [{CALL}]", "Sure.", [SHORT]),
        ("bare JSON", f"Sure.<|python_tag|>{CALL}; {CALL}", "Sure.", [SHORT, SHORT]),
        ("bare JSON", f"{CALL}; {CALL}", "", [SHORT, SHORT]),
        (
            "bare JSON",
            '{"name": "weather", "parameters": {"city": 12, "days": "3", "tags": "[\\"a\\"]", "other": "4"}}',
            "",
            [{"name": "weather", "arguments": {"city": "12", "days": 3, "tags": ["a"], "other": "4"}}],
        ),
        ("bare JSON", "[weather(city='Rome'), clock.now()]", "", [SHORT, CLOCK]),
        ("name, then JSON", "</think><|do|>fn.clock.now:0<|with|><|done|>", "", [CLOCK]),
        ("parameter tags", "</think>So.<function=weather><parameter=city>Rome</parameter></function>", "So.", [SHORT]),
        (
            "parameter tags",
            "</think><function=weather>\n<parameter=city>\n 1</parameter> 2\n\n</parameter>\n</function>",
            "",
            [{"name": "weather", "arguments": {"city": " 1</parameter> 2\n"}}],
        ),
        ("Python", "<|do|>[weather(city='it's, so')]", "", [{"name": "weather", "arguments": {"city": "it's, so"}}]),
        (
            "channels",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
            '<|constrain|>json<|message|>{"city":"Rome"}<|call|>',
            "Wait.",
            [SHORT],
        ),
        ("Python amid text", "Say [clock.now()] to ask.", "Say [clock.now()] to ask.", []),
        ("none", f"<tool_call>\n{CALL}\n</tool_call>", "", [SHORT]),
        ("none", f"<|do|>[{CALL}]<|done|>", "", [SHORT]),
    ],
)
def test_calls_as_models_really_write_them(style, said, reply, calls):
    for size in (1, 999):
        assert talk(style).parsed(said, size) == (None, reply, calls)


@pytest.mark.parametrize(
    "said",
    [
        "a <tool_",
        "  indented\n\n",
        '<tool_call>{"name": "weather", "arguments": {',
        '{"name": "other", "arguments": {}}',
        '{"name": "weather", "age": 3}',
        f"Write {CALL}",
        f"Write\n```json\n{CALL}\n```\nto ask.",
        '{"name": "weather", "arguments": {"a": 1e999}}',
        "Tags such as <think> and </think>, or <tool_call>, stay.",
        "[" * 300,
    ],
)
def test_what_is_no_call_stays_content(said):
    for size in (1, 999):
        assert talk("tagged JSON").parsed(said, size) == (None, said, [])


def test_a_call_that_max_tokens_cut_short_is_not_made():
    said = "</think><function=weather>\n<parameter=city>\nRome\n</parameter>\n"
    assert talk("parameter tags").parsed(said, reason="length")[2] == []


def test_a_call_in_a_thought_that_the_prompt_opened_is_a_mention():
    mention = "Try <tool_call>\n<function=clock.now>\n</function>\n</tool_call>"
    assert talk("parameter tags").parsed(f"{mention}\n</think>\n\nNo.") == (mention, "No.", [])
    assert talk("parameter tags").parsed(mention, reason="length") == (mention, "", [])


def test_a_thought_whose_tags_only_the_prompt_has():
    chat = Conversation(tokenizer_with(NO_CALLS.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"), False))
    assert chat.parsed("Hm.</think>\n\n4", tools=None) == ("Hm.", "4", [])


def test_text_that_spells_a_special_token_stays_text():
    chat, spelled = talk("channels"), tokenizers.byte_level().encode("a<|end|>b<|return|>")[1:]
    opening = chat.tokenizer.encode("<|channel|>final<|message|>")[1:]
    assert chat.parsed(opening + spelled, tools=None) == (None, "a<|end|>b<|return|>", [])


def test_a_stream_shows_each_field_as_it_comes():
    pieces = talk("tagged JSON").pieces(f"<think>ab</think>cd<tool_call>{CALL}</tool_call>efgh")
    assert [each.reasoning for each in pieces if each.reasoning] == ["a", "b"]
    assert [each.text for each in pieces if each.text][:2] == ["c", "d"]
    assert any(each.tool_calls for each in pieces[:-2])


def test_a_sentencepiece_reply_has_no_leading_space_unless_it_continues_one():
    chat = Conversation(tokenizer_with(tokenizers.TEMPLATE, False, tokenizers.byte_fallback))
    assert chat.parsed("a b", tools=None)[1] == "a b"
    assert chat.parsed("a b", tools=None, messages=[*ASK, {"role": "assistant", "content": "b"}])[1] == " a b"


@pytest.mark.parametrize(
    ("turn", "said"),
    [
        ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "Yes.<|im_end|>\nmore"),
        ("{{ m.role }}: {{ m.content }}\n\n", "Yes.\n\nuser: more"),
        ("<|{{ m.role }}|>{{ m.content }}", "Yes.<|user|>more"),
    ],
)
def test_a_turn_ends_at_a_marker_that_is_no_token(turn, said):
    prompt = turn.partition("{{ m.content")[0].replace("{{ m.role }}", "assistant")
    template = f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    assert Conversation(tokenizer_with(template, False)).parsed(said, tools=None) == (None, "Yes.", [])


def test_tools_are_refused_where_calls_cannot_be_read_back():
    chat = Conversation(tokenizer_with(UNREADABLE))
    with pytest.raises(ValueError, match="cannot read"):
        chat.read()
    assert chat.parsed("Yes.", tools=None) == (None, "Yes.", [])


def test_a_response_template_is_used_where_there_is_one():
    tokenizer = tokenizer_with(UNREADABLE)
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {
        "start_anchor": "<|turn|>assistant\n",
        "fields": {
            "thinking": {"open": "((", "close": "))"},
            "tool_calls": {"open_pattern": r"<\|do\|>(?P<name>\w+)", "close": "<|done|>", "repeats": True}
            | {"content": "json", "transform": call},
            "content": {"close": "<|over|>"},
        },
    }
    chat, wanted = Conversation(tokenizer), {"name": "weather", "arguments": {"days": 3}}
    for size in (1, 999):
        assert chat.parsed('((Hm.)) So.<|do|>weather{"days": "3"}<|done|>', size) == ("Hm.", "So.", [wanted])
        assert chat.parsed("So.<|do|>weather{<|done|>", size) == (None, "So.{", [])


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        ("END", ("a END\n\nb", "c ", [])),
        ("\n\n", ("a END\n\nb", "c END", [])),
        ("Rome", ("a END\n\nb", "c END\n\nd", [SHORT, SHORT])),
        ("</think>", ("a END\n\nb", "", [])),
        ("</tool_call>", ("a END\n\nb", "c END\n\nd", [SHORT])),
    ],
)
def test_a_stop_string_ends_only_the_answer_unless_it_has_a_marker(stop, wanted):
    said = "<think>\na END\n\nb\n</think>\n\nc END\n\nd" + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2
    assert talk("tagged JSON").parsed(said, stop=[stop]) == wanted


def test_the_start_of_a_stop_string_is_shown_at_the_end():
    assert talk("tagged JSON").parsed("<think>a</think>b EN", stop=["END"], reason="length") == ("a", "b EN", [])


def test_an_answer_keeps_its_indent_after_a_thought():
    for size in (1, 999):
        assert talk("tagged JSON").parsed("<think>a</think>\n\n    b", size) == ("a", "    b", [])
        assert talk("tagged JSON").parsed("<think>a</think> b", size) == ("a", "b", [])


def test_channels_may_think_again_and_be_cut_anywhere():
    thought, onward = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    said = f"{thought}a{onward}<|channel|>commentary<|message|>b{onward}{thought}c{onward}<|channel|>final<|message|>d"
    ids = talk("channels").tokenizer.encode(said, add_special_tokens=False)
    assert talk("channels").parsed(ids) == ("a\nc", "b\nd", [])
    for count in range(1, len(ids)):
        reasoning, content, _ = talk("channels").parsed(ids[:count], reason="length")
        assert "a\nc".startswith(reasoning or "") and "b\nd".startswith(content)


def test_a_call_may_lack_the_id_that_its_template_writes():
    template = STYLES["id, then JSON text"].replace("{{ c.id }}", "{{ f.name }}<|q|>{{ c.id }}")
    said = 'So.<|do|>weather<|with|>{"city": "Rome"}<|done|><|do|>clock.now<|q|>abc<|with|>{}<|done|>'
    assert Conversation(tokenizer_with(template)).parsed(said) == (None, "So.", [SHORT, CLOCK])


def test_cdata_is_unwrapped_only_where_the_template_writes_it():
    wrapping = STYLES["parameter tags"].replace("{{ v }}", "{{ '<![CDATA[%s]]>' % v if '<' in v | string else v }}")
    said = "</think><function=weather><parameter=city><![CDATA[<a>]]></parameter></function>"
    for chat, city in [(talk("parameter tags"), "<![CDATA[<a>]]>"), (Conversation(tokenizer_with(wrapping)), "<a>")]:
        assert chat.parsed(said)[2] == [{"name": "weather", "arguments": {"city": city}}]


_THOUGHTS = [
    ("tagged JSON", "<think>\nSo é.\n</think>", "\n\nYes"),
    ("parameter tags", "So é.\n</think>", "\n\nYes"),
    ("channels", "<|channel|>analysis<|message|>So é.<|end|>", "<|start|>assistant<|channel|>final<|message|>Yes"),
    ("tagged JSON", "", "Yes"),
    ("channels", "", "<|channel|>final<|message|>Yes<|end|>"),
]


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize(("style", "thought", "rest"), _THOUGHTS)
def test_the_tokens_of_reasoning_are_counted_however_they_arrive(style, thought, rest, has_markers):
    chat = talk(style, has_markers)
    counts = {sum(each.reasoning_tokens for each in chat.pieces(thought + rest, size)) for size in (1, 3, 1000)}
    assert counts == {len(chat.tokenizer.encode(thought, add_special_tokens=False))}


@pytest.mark.parametrize(("style", "thought"), [each[:2] for each in _THOUGHTS[:3]])
def test_given_reasoning_follows_the_prompt_and_cannot_inject_a_token(style, thought):
    chat = talk(style)
    given, quoting = (chat.reader.read_chat(ASK, "", ChatOptions(reasoning=each)) for each in ("So é.", "</s>"))
    assert chat.tokenizer.decode(given.ids) == chat.prompt(tools=None) + thought.replace(".\n", ".")
    assert not given.reply.thinks and 1 not in quoting.ids
