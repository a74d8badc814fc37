"""Which tokens of a data file are trained. No ranks start."""

import json
import tracemalloc

import pytest

from shardwise.cli.finetune.encoder import TrainingSequence
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.errors import InvalidArgument
from support import tokenizers
from support.finetune_data import PLAIN, WITH_CALLS, assistant, encoded, encoder_for, sequences_of, template, user

CHAT = [user("a"), assistant("b"), user("b"), assistant("a")]
BOTH_REPLIES = ["<s>[user]a</s> [assistant]«b</s>» [user]b</s> [assistant]«a</s>»"]


@pytest.fixture
def read(tmp_path):
    """Returns each sequence as text, with the trained parts in «»."""

    def read(*lines, source=PLAIN, **settings):
        encoder, data = encoder_for(source, **settings), tmp_path / "data.jsonl"
        data.write_bytes(b"\n".join(each if isinstance(each, bytes) else json.dumps(each).encode() for each in lines))
        return sequences_of(encoded(data, tmp_path / "tokens", encoder), encoder)

    return read


def test_a_text_has_one_bos_and_one_eos(read):
    assert read({"text": "ab"}, {"text": "<s>ab</s>", "messages": None, "id": 7}) == ["<s>«ab</s>»"] * 2


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, BOTH_REPLIES),
        (template("[{{ m.role }}]{% generation %}{{ m.content }}{% endgeneration %}</s> "), BOTH_REPLIES),
        (template("[{{ m.role }}]{{ m.content }}</s> ", after="</s>"), BOTH_REPLIES),
        (template("[{{ m.role }}]{{ m.content }}</s> ", after="[assistant]"), BOTH_REPLIES),
        (template("[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}</s> "), BOTH_REPLIES),
        (tokenizers.TEMPLATE, ["<s>[user]a[assistant]«b</s>»", "<s>[user]a[assistant]b[user]b[assistant]«a</s>»"]),
        (
            template("{{ '<next>' if m.role == 'user' else '[assistant]' }}{{ m.content }}"),
            ["<s><next>a[assistant]«b<next>»b[assistant]«a<next>»"],
        ),
        (
            template("[{{ m.role }}]{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}</s>"),
            ["<s>[user]!a</s>[assistant]«b</s>»", "<s>[user]a</s>[assistant]b</s>[user]!b</s>[assistant]«a</s>»"],
        ),
    ],
    ids=["plain", "tags", "last eos", "always asks", "parts", "no end", "ends with next role", "marks last question"],
)
def test_only_replies_and_their_ends_are_trained(read, source, expected):
    assert read({"messages": CHAT}, source=source, stops=["<next>"]) == expected


def test_reasoning_that_later_prompts_drop_is_still_trained(read, caplog):
    source = template("[{{ m.role }}]{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>")
    chat = [user("a"), assistant("<think>x</think>b"), user("c"), assistant("<think>y</think>d")]
    assert read({"messages": chat}, source=source) == [
        "<s>[user]a</s>[assistant]«<think>x</think>b</s>»",
        "<s>[user]a</s>[assistant]b</s>[user]c</s>[assistant]«<think>y</think>d</s>»",
    ]
    assert "1 of 1 lines become several sequences" in caplog.text


def test_a_prompt_that_opens_reasoning(read, caplog):
    source = template("[{{ m.role }}]{{ m.content }}</s>", prompt="[assistant]<think>")
    assert read({"messages": [user("a"), assistant("<think>x</think>b")]}, source=source)[0].endswith(
        "«x</think>b</s>»"
    )
    assert not caplog.text
    assert read({"messages": CHAT[:2]}, source=source) == ["<s>[user]a</s>[assistant]«b</s>»"]
    assert "prompt ends in '</s>[assistant]<think>'" in caplog.text


def test_a_token_that_spans_the_prompts_end_is_trained(read):
    source = template("{{ m.role[0] }}: {{ m.content }}</s>", prompt="a: ", before="")
    [sequence] = read({"messages": CHAT[:2]}, source=source, tokenizer=tokenizers.byte_fallback())
    assert sequence.endswith("«▁b</s>»")


def test_an_end_at_which_the_model_does_not_stop(read, caplog):
    source = template("[{{ m.role }}]{{ m.content }}<end> ")
    assert read({"messages": CHAT[:2]}, source=source) == ["<s>[user]a<end> [assistant]«b<end>»"]
    assert "--stop-token-ids 261" in caplog.text


def test_greetings_weights_parts_quoted_ends_and_last_questions(read):
    parts = [{"type": "text", "text": "x</s>", "image_url": None}, {"type": "text", "text": "y"}]
    chat = [assistant("Hi"), user("a"), assistant("no", weight=0), user("b"), assistant(parts), user("c")]
    assert read({"messages": json.dumps(chat)}) == [
        "<s>[assistant]Hi</s> [user]a</s> [assistant]no</s> [user]b</s> [assistant]«x</s>\ny</s>»"
    ]


@pytest.mark.parametrize("field", ["system", "system_prompt"])
def test_a_system_prompt_beside_the_messages(read, field):
    whole = [{"role": "system", "content": "x"}, *CHAT[:2]]
    lines = [{"messages": CHAT[:2], field: "x"}, {"messages": whole, field: "x"}, {"messages": whole, field: ""}]
    assert read(*lines) == ["<s>[system]x</s> [user]a</s> [assistant]«b</s>»"] * 3


def test_an_empty_cell_of_a_table_counts_as_absent(read):
    gaps = dict.fromkeys(["text", "system", "train", "images"], float("nan"))
    assert read({"messages": CHAT, **gaps}) == BOTH_REPLIES


@pytest.mark.parametrize("mark", [{"train": False}, {"Label": False}, {"loss": False}, {"weight": 0}, {"training": 0}])
def test_unwanted_replies_and_lines_are_not_trained(read, mark, caplog):
    chat = [user("a"), assistant("no", **mark), user("b"), assistant("c", train=True)]
    kept = read({"messages": chat, "label": True}, {"messages": CHAT, **mark}, {"text": "no", **mark})
    assert kept == ["<s>[user]a</s> [assistant]no</s> [user]b</s> [assistant]«c</s>»"]
    assert "2 of 3 lines are left out, since their train, label or weight" in caplog.text


def test_fields_that_repeat_the_text_pass_and_notes_are_named(read, caplog):
    alpaca = {"instruction": "Add", "input": "", "output": "4", "text": "Add\n4</s>", "images": [], "label": 0}
    chat = {"messages": CHAT, "prompt": "a", "chosen": CHAT, "answer": "z", "id": 7}
    assert read(alpaca, chat) == ["<s>«Add\n4</s>»", *BOTH_REPLIES]
    assert "These fields are not used: answer, id, label." in caplog.text


def test_template_options_and_the_date_of_the_run(read):
    source = template("{{ m.content }}</s>", prompt="", before="{{ strftime_now('%Y') }}{{ mood }}")
    assert read({"messages": CHAT[:2], "chat_template_kwargs": {"mood": "?"}}, source=source) == ["2001?a</s>«b</s>»"]


@pytest.mark.parametrize(
    "call",
    [
        {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}},
        {"function": {"name": "add", "arguments": {"a": 1}}, "id": None},
        {"name": "add", "args": {"a": 1}},
    ],
)
def test_tool_calls_as_they_are_saved(read, call):
    result = {"role": "tool", "content": {"sum": 1}, "tool_calls": None}
    chat = [user("a"), assistant(None, tool_calls=[call]), result, assistant("b", tool_calls=[])]
    line = {"messages": chat, "tools": '[{"name": "add"}]'}
    expected = ['<s>add;[user]a</s>[assistant]«add{"a": 1}</s>»[tool]{"sum": 1}</s>[assistant]«b</s>»']
    assert read(line, source=WITH_CALLS) == expected
    assert read(line, source=WITH_CALLS.replace(" | tojson", "")) == expected
    [as_text] = read(line, source=PLAIN)
    assert (
        '[assistant]«<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call></s>» [user]<tool_res' in as_text
    )


def test_windows_files_are_the_same(read):
    assert read(b'\xef\xbb\xbf{"text": "a"}\r', b"\r", b"  ", b'{"text": "b"}\r') == read({"text": "a"}, {"text": "b"})


def test_long_and_empty_lines_are_counted(read, caplog):
    late = {"messages": [user("a" * 30), assistant("b")]}
    kept = read({"text": "a" * 30}, late, {"text": " "}, {"messages": CHAT}, {"text": "b"}, max_length=23)
    assert kept == [f"<s>«{'a' * 22}»", "<s>[user]a</s> [assistant]«b</s>»", "<s>«b</s>»"]
    for told in ("2 of 5 lines were cut to --max-length 23", "1 of 5 lines are left out, since their replies", "empty"):
        assert told in caplog.text
    with pytest.raises(InvalidArgument, match="Every reply begins after --max-length 23"):
        read(late, max_length=23)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'{"text": "\xe9"}', "UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (CHAT, "not an object"),
        (b"[", "array or object goes on past the line"),
        (b'{"text": "a", "text": "b"}', 'the field "text" twice'),
        ({"text": "2 + 2 =", "output": "4"}, '"output" .* would be lost'),
        ({"text": "A or B? Answer:", "Response": "A"}, '"Response" .* would be lost'),
        ({"text": "a", "system": "Be brief"}, '"system" .* would be lost'),
        ({"text": "a", "instruction": "Repeat"}, '"instruction" .* would be lost'),
        ({"messages": CHAT[:3], "completion": "b"}, '"completion" .* would be lost'),
        ({"messages": CHAT, "completion": [assistant("c")]}, '"completion" .* would be lost'),
        ({"messages": CHAT, "functions": [{"name": "add"}]}, '"functions" .* would be lost'),
        ({"messages": CHAT, "images": ["a.png"]}, '"images", and only text'),
        ({"messages": CHAT, "label": 0}, "label 0"),
        ({"messages": CHAT, "label": "FALSE"}, "label 'FALSE'"),
        ({"messages": CHAT, "Train": "no"}, '"Train" is not read'),
        ({"text": "ab", "labels": [-100, 5]}, '"labels" is not applied'),
        ({"text": "ab", "audio_paths": ["a.wav"]}, '"audio_paths"'),
        ({"text": "ab", "loss_mask": [0, 1]}, '"loss_mask" is not applied'),
        ({"messages": [{"role": "system", "content": "x"}, *CHAT], "system": "y"}, '"system" differs'),
        ({"messages": [user("a") | {"images": ["a.png"]}, assistant("b")]}, 'Message 1 has "images"'),
        ({"messages": [user("a") | {"train": True}, assistant("b")]}, "only replies are trained"),
        ({"messages": [user("a"), assistant("b", train="no")]}, "train of message 2"),
        ({"messages": [user("a"), assistant([{"type": "text", "text": "b", "train": False}])]}, 'part .* "train"'),
        ({"prompt": "a"}, 'columns are "prompt"'),
        ({"text": ["a"]}, "must be a string"),
        ({"text": "a", "messages": CHAT}, "not both"),
        ({"text": "<next>"}, "the model has only 262"),
        ({"messages": "Hi"}, "not JSON"),
        ({"messages": CHAT[:1]}, "no reply"),
        ({"messages": [user("a"), {"role": "critic", "content": "b"}]}, "role of message 2.*'critic'"),
        ({"messages": [user("a"), assistant(None)]}, "Message 2 needs a content"),
        ({"messages": [user([{"type": "image", "url": "a.png"}]), assistant("b")]}, "Message 1 has an image"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "weight"),
        ({"messages": [user("a"), assistant("b", reasoning_content="why")]}, "reasoning_content 'why' out"),
        ({"messages": [user("a"), assistant("", function_call="add")]}, "function_call"),
        ({"messages": [user("a"), assistant("", tool_calls=[{"name": "add", "arguments": "{"}])]}, "arguments"),
    ],
)
def test_a_bad_line_is_named(read, line, named):
    with pytest.raises(InvalidArgument, match=f"^Line 3 of .*{named}.*\nLine 5 of"):
        read({"text": "a"}, b"", line, {"text": "b"}, {}, vocabulary=262)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (template("[{{ m.role }}]{{ m.content }}</s>", prompt="Answer:"), "cannot be located"),
        ("{% for m in messages | reverse %}{{ m.content }}</s>{% endfor %}", "leaves a reply's text 'b' out"),
        ("{{ raise_exception('No chats') }}", "No chats"),
    ],
)
def test_a_template_whose_replies_cannot_be_found(read, source, named):
    with pytest.raises(InvalidArgument, match=named):
        read({"messages": CHAT}, source=source)


@pytest.mark.parametrize("role", ["system", "tool", "ipython"])
def test_context_that_the_template_leaves_out_is_refused(read, role):
    line = {"messages": [user("a"), {"role": role, "content": '"x"'}, assistant("b")]}
    source = template("{% if m.role in ['user', 'assistant'] %}[{{ m.role }}]{{ m.content }}</s>{% endif %}")
    with pytest.raises(InvalidArgument, match=f"^Line 2 of .*leaves the {role} message"):
        read({"messages": CHAT}, line, source=source)
    escaping = template("[{{ m.role }}]{{ m.content if m.role == 'assistant' else m.content | tojson }}</s>")
    assert read(line, source=escaping)[0].endswith("[assistant]«b</s>»")


def test_an_end_in_another_field_changes_nothing(read):
    source = template("[{{ m.role }}]{{ m.content }}</s> ", after="[assistant]")
    chat = [user("a"), assistant("b", raw="b</s>")]
    assert read({"messages": chat}, source=source) == ["<s>[user]a</s> [assistant]«b</s>»"]


def test_tokens_are_not_kept_in_memory(tmp_path):
    tracemalloc.start()
    try:
        tokens = TokenFile.write(
            tmp_path / "tokens", ([TrainingSequence([line] * 500, [True] * 500)] for line in range(1000))
        )
        [last] = tokens.read([999])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert last.tolist() == [999] * 500
    assert tokens.lengths().tolist() == [500] * 1000
    assert peak < tokens.path.stat().st_size / 10
