"""The forms of examples: messages, ShareGPT, Alpaca, prompts and completions, and preference pairs."""

import json

import pytest

from shardwise.cli.finetune.data_source import DataOptions
from shardwise.errors import InvalidArgument
from support.finetune_data import WITH_CALLS, assistant, encoded, encoder_for, sequences_of, template, user

SYSTEM = {"role": "system", "content": "s"}
ONE = "<s>[user]q</s>[assistant]«a</s>»"
PAIR = [ONE, "<s>[user]q</s>[assistant]«b</s>»"]


@pytest.fixture
def read(tmp_path):
    def read(*rows, source=WITH_CALLS, max_length=500, **options):
        encoder, data = encoder_for(source, max_length), tmp_path / "data.jsonl"
        data.write_text("\n".join(map(json.dumps, rows)))
        read.tokens = encoded(data, tmp_path / "tokens", encoder, **options)
        return sequences_of(read.tokens, encoder)

    return read


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def test_every_form_of_one_exchange_is_the_same(read, caplog):
    chat = [user("q"), assistant("a")]
    rows = [
        {"messages": chat},
        {"Messages": [{"Role": "USER", "Content": "q"}, {"Role": "Model", "Content": "a"}]},
        {"conversations": sharegpt("human", "q", "gpt", "a")},
        {"conversations": ["q", "a"]},
        {"conversation": json.dumps(chat)},
        {"chat": repr(chat)},
        {"instruction": "q", "input": "", "output": "a", "history": [], "system": None},
        {"input": "q", "output": "a"},
        {" Question ": "q", "ANSWER": "a"},
        {"prompt": "q", "instruction": "q", "completion": "a", "text": None},
        {"prompt": chat[:1], "completion": chat[1:]},
        {"prompt": json.dumps(chat[:1]), "completion": "a"},
        {"prompt": "q", "completion": chat},
    ]
    assert read(*rows) == [ONE] * len(rows)
    assert not read.tokens.is_preference
    assert not caplog.text


def test_the_digest_is_that_of_stored_runs(read):
    read({"text": "One"}, {"messages": [user("q"), assistant("a")], "id": 1})
    assert read.tokens.digest == "bdf9fdc46748b4e6b64c5cd1d7ab9faabcc91b0c7834c5301cde84536d43d4de"


def test_alpacas_input_system_and_history(read):
    chat = [SYSTEM, user("h"), assistant("r"), user("i\n\nx"), assistant("a")]
    alpaca = {"instruction": "i", "input": "x", "output": "a", "System Prompt": "s", "history": [["h", "r"]]}
    dolly = {"instruction": "i", "context": "x", "response": "a", "system": "s", "history": "[['h', 'r']]"}
    assert read(alpaca, dolly) == read({"messages": chat}) * 2


def test_replies_inside_a_prompt_are_not_trained(read):
    row = {"prompt": [user("h"), assistant("r"), user("q")], "completion": [assistant("a")]}
    assert read(row) == ["<s>[user]h</s>[assistant]r</s>[user]q</s>[assistant]«a</s>»"]


def test_a_reply_that_is_json_stays_text(read):
    reply = '[{"role": "user", "name": "Ann"}]'
    assert read({"prompt": "q", "completion": reply}) == [ONE.replace("«a", f"«{reply}")]


def test_raw_prompts_are_joined_as_trl_joins_them(read, caplog):
    row = {"prompt": "2 + 2 =", "completion": " 4"}
    assert read(row, raw_prompts=True) == ["<s>2 + 2 =« 4</s>»"]
    assert not caplog.text
    assert read(row, source=None) == ["<s>2 + 2 =« 4</s>»"]
    assert "no chat template" in caplog.text


def test_tool_calls_in_sharegpt_and_in_openais_older_form(read):
    call, tools = {"name": "add", "arguments": {"b": 1, "a": 2.5}}, [{"name": "add"}]
    result = {"role": "tool", "content": "3"}
    expected = read({"messages": [user("q"), assistant("", tool_calls=[call]), result, assistant("a")], "tools": tools})
    turns = sharegpt("human", "q", "function_call", json.dumps(call), "observation", "3", "gpt", "a")
    older = [user("q"), assistant(None, function_call=call), result | {"role": "function"}, assistant("a")]
    rows = [{"conversations": turns, "Tools": json.dumps(tools)}, {"messages": older, "tools": tools}]
    assert read(*rows) == expected * 2


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_reasoning_goes_where_the_template_reads_it(read, field):
    source = template("[{{ m.role }}]{{ m.%s }}|{{ m.content }}</s>" % field)  # noqa: UP031
    rows = [{"messages": [user("q"), assistant("a", **{name: "why"})]} for name in ("reasoning_content", "Thinking")]
    rows.append({"question": "q", "Reasoning": "why", "answer": "a"})
    assert read(*rows, source=source) == ["<s>[user]|q</s>[assistant]«why|a</s>»"] * 3


def test_every_form_of_a_preference_is_the_same(read, caplog):
    chats = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        {"messages": [user("q")], "Chosen": "a", "Rejected": "b"},
        chats,
        {"prompt": "q"} | {key: json.dumps(chat) for key, chat in chats.items()},
        {"conversations": sharegpt("human", "q"), "chosen": sharegpt("gpt", "a")[0], "rejected": sharegpt("gpt", "b")},
    ]
    assert read(*rows) == PAIR * len(rows)
    assert read.tokens.is_preference
    assert read.tokens.lengths().tolist() == [44] * len(rows)
    assert not caplog.text
    assert read({"chosen": "It is blue", "rejected": "It is red"}) == ["<s>It is« blue</s>»", "<s>It is« red</s>»"]


def test_only_the_replies_that_differ_are_trained_in_a_pair(read, caplog):
    start = [user("h"), assistant("r"), user("q")]
    rows = [{"chosen": [*start, assistant("a")], "rejected": [*start, assistant("b")]}]
    rows += [{"prompt": "q", "chosen": "a" * 50 + end, "rejected": "a" * 50} for end in ("", "b")]
    assert [each.partition("«")[2] for each in read(*rows, max_length=45)] == ["a</s>»", "b</s>»"]
    assert "2 of 3 lines are left out, since chosen and rejected do not differ" in caplog.text


def test_a_text_or_chat_beside_another_form_is_trained_and_named(read, caplog):
    alpaca = {"instruction": "q", "output": "a", "text": "q: a"}
    assert read(alpaca) == ["<s>«q: a</s>»"]
    assert "--ignore-column text" in caplog.text
    assert read(alpaca, ignore_column=["text"]) == [ONE]
    chat = [user("q"), assistant("a")]
    rated = {"prompt": "q", "messages": chat, "chosen": chat, "rejected": [user("q"), assistant("b")]}
    assert read(rated) == [ONE]
    assert "--ignore-column messages" in caplog.text
    assert read(rated, ignore_column=["messages"]) == PAIR
    assert read(rated, column=[("completion", "chosen")]) == [ONE]


def test_columns_named_by_flags(read, caplog):
    row = {"Title": "t", "text": "q", "solution": "a", "answer": "z", "persona": "s"}
    flags = [("prompt", "title"), ("prompt", "text"), ("completion", "solution"), ("system", "persona")]
    assert read(row, column=flags) == ["<s>[system]s</s>[user]t\n\nq</s>[assistant]«a</s>»"]
    assert "not used: answer." in caplog.text
    with pytest.raises(InvalidArgument, match=r'no column "person"\. Its columns are Title, text'):
        read(row, column=[*flags[:3], ("system", "person")])
    with pytest.raises(InvalidArgument, match="Did you mean prompt=title"):
        DataOptions(column=[("title", "prompt")])


@pytest.mark.parametrize(
    ("row", "part"),
    [
        ({"prompt": [user("q")], "completion": "a"}, "context"),
        ({"messages": [user("q"), assistant("a")]}, "input"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "reasoning"),
        ({"text": "t"}, "history"),
    ],
)
def test_a_named_column_is_never_dropped(read, row, part):
    with pytest.raises(InvalidArgument, match=f"has no {part}, .*'more'.* would be lost"):
        read(row | {"extra": "more"}, column=[(part, "extra")])


def test_rows_without_a_reply_or_unwanted_are_counted(read, caplog):
    rows = [{"prompt": "q", "completion": each} for each in ("a", "", None, " ")]
    assert read(*rows, rows[0] | {"label": False}) == [ONE]
    assert "3 of 5 lines are left out, since their text or reply is empty. The first is line 2 of" in caplog.text
    assert "1 of 5 lines are left out, since their train" in caplog.text


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"problem": "q", "solution": "a", "answer": "b"}, '"solution", "answer" could each be the completion'),
        ({"prompt": "q", "Prompt": "r", "output": "a"}, '"prompt", "Prompt" could each'),
        ({"Text": "q", "conversations": ["q", "a"]}, 'not both.*"Text", "conversations"'),
        ({"prompt": {"0": "q", "1": "r"}, "completion": {"0": "a", "1": "b"}}, 'orient="records"'),
        ({"title": "q", "body": "a"}, 'columns are "title", "body".*--column'),
        ({"prompt": "q", "completion": "a", "rejected": "b"}, 'needs "chosen" and "rejected"'),
        ({"prompt": "", "completion": "a"}, "prompt is empty"),
        ({"prompt": "q", "completion": 1.1}, "must be a string, not 1.1"),
        ({"prompt": "q", "completion": "a", "image": "a.png"}, '"image", and only text'),
        ({"prompt": "q", "completion": "a", "label": 0}, "label 0"),
        ({"prompt": "q", "completion": "a", "documents": ["d"]}, '"documents" .* would be lost'),
        ({"prompt": "q", "completion": "a", "reasoning": "why"}, "'why' out"),
        ({"prompt": "<s>[user]q", "completion": "a"}, "--raw-prompts"),
        ({"prompt": '[{"role": "user", "content": "cut', "completion": "a"}, "not JSON"),
        ({"prompt": "r", "completion": [user("q"), assistant("a")]}, "prompt is not in the chat"),
        ({"chosen": [user("q"), assistant("a")], "rejected": [user("r"), assistant("b")]}, "same messages"),
        ({"chosen": "a", "rejected": "b"}, "prompt is empty"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "is a preference pair, and line 1 of .* is not"),
    ],
)
def test_an_ambiguous_or_bad_row_is_named(read, row, named):
    with pytest.raises(InvalidArgument, match=f"^Line 2 of .*{named}"):
        read({"text": "a"}, row)
