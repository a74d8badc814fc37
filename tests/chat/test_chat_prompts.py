"""Histories and templates as clients and users give them."""

import json

import pytest

from support.chats import ASK, NO_CALLS, STYLES, Conversation, tokenizer_with

SYSTEM = {"role": "system", "content": "Be brief."}


def talk(template):
    return Conversation(tokenizer_with(STYLES.get(template, template)))


def with_calls(*arguments):
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"<{each['id']}>"} for each in reversed(calls)]
    return [SYSTEM, *ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize("template", [*STYLES, pytest.param(NO_CALLS, id="none")])
def test_every_template_shows_two_calls_and_arguments_that_were_cut_short(template):
    prompt = talk(template).prompt(with_calls('{"city": "Rome"}', '{"city": "Par'))
    assert all(each in prompt for each in ("Be brief.", "clock.now", "Rome", "Par", "<call_0>", "<call_1>"))


def test_a_template_of_single_calls_gets_each_with_its_own_result():
    prompt = talk("bare JSON").prompt(with_calls({"city": "Rome"}, {"city": "Paris"}))
    assert sorted(words := ["Rome", "<call_0>", "Paris", "<call_1>"], key=prompt.index) == words


def test_a_system_message_reaches_a_template_that_would_drop_it():
    template = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert talk(template).prompt([SYSTEM, *ASK], tools=None) == "[user]Be brief.\n\nHi"


def test_a_system_message_reaches_a_template_that_puts_it_only_into_a_last_question():
    turn = "{{ messages[0].content ~ ' ' if loop.last and m.role == 'user' and loop.index0 }}{{ m.content }}"
    chat = talk(f"{{% for m in messages %}}{{% if m.role != 'system' %}}[{turn}{{% endif %}}{{% endfor %}}")
    assert chat.prompt([SYSTEM, *ASK], tools=None) == "[Be brief. Hi"
    assert chat.prompt([SYSTEM, *ASK, {"role": "assistant", "content": "So"}], tools=None) == "[Be brief.\n\nHi[So"


def test_a_role_that_the_template_leaves_out_is_refused():
    chat = talk("{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}")
    with pytest.raises(ValueError, match="'USER'"):
        chat.read([*ASK, {"role": "USER", "content": "Hello?"}], None)


def test_a_last_assistant_message_is_continued():
    chat, begun = talk("tagged JSON"), [*ASK, {"role": "assistant", "content": "Good"}]
    assert chat.prompt(begun, tools=None) == chat.tokenizer.apply_chat_template(
        begun, continue_final_message=True, tokenize=False
    )
    assert chat.prompt(begun, add_generation_prompt=True).endswith("Good<|over|>\n<|turn|>assistant\n")
    assert chat.parsed(" day", messages=begun) == (None, " day", [])
    assert chat.parsed("m.</think>4", messages=[*ASK, {"role": "assistant", "content": "<think>H"}]) == ("m.", "4", [])


def test_a_template_is_read_from_its_file(tmp_path):
    template, chat = "é{{ messages[0].content }}\n!", talk(NO_CALLS)
    (tmp_path / "mine.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": template}))
    for given in (str(tmp_path / "mine.jinja"), tmp_path / "mine.json"):
        assert chat.prompt(tools=None, template=given) == "éHi\n!"


@pytest.mark.parametrize("given", ["chatml", "./missing.jinja", "{{ bos_token }}Hello", "", "a" * 5000, 3])
def test_a_template_that_leaves_out_the_messages_is_refused(given):
    with pytest.raises(ValueError, match="out the messages"):
        talk(NO_CALLS).read(template=given)


def test_one_of_several_templates_is_chosen_by_name_or_by_tools():
    chat = Conversation(tokenizer_with({"default": NO_CALLS, "tool_use": STYLES["channels"]}))
    assert "<|turn|>" in chat.prompt(tools=None)
    assert all("<|start|>" in each for each in (chat.prompt(), chat.prompt(tools=None, template="tool_use")))


def test_a_template_that_changes_a_list_in_place():
    template = (
        "{% set ns = namespace(said=[]) %}{% for m in messages %}{% set _ = ns.said.append(m.content) %}{% endfor %}"
        "{% set first = ns.said.pop(0) %}{{ first }}{{ ns.said | length }}"
    )
    assert talk(template).prompt(tools=None) == "Hi0"


def test_a_function_is_a_tool():
    def double(number: int):
        """Doubles.

        Args:
            number: Any.
        """

    said = "</think><function=double><parameter=number>2</parameter></function>"
    assert talk("parameter tags").parsed(said, tools=[double])[2] == [{"name": "double", "arguments": {"number": 2}}]
