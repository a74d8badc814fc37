import json
import re

import pytest

from shardwise.server.tool_calls import CallFinder, opening_pattern
from shardwise.server.tool_formats import ToolFormat
from support import tokenizers


def format_of(before, key, after):
    """From a template that writes calls between these."""
    tokenizer = tokenizers.byte_level()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[CALLS]"]})
    call = f'{{"name": "{{{{ c.function.name }}}}", "{key}": {{{{ c.function.arguments | tojson }}}} }}'.replace(
        "}} }", "}}}"
    )
    template = (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{before}{call}{after}{{% endfor %}}</s>"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return ToolFormat.of(tokenizer, template)


def read(form, text, step):
    finder, pieces = CallFinder(form, {"f"}), [text[i : i + step] for i in range(0, len(text), step)]
    results = [finder.add(piece, last=False) for piece in pieces] + [finder.add("", last=True)]
    return "".join(content for content, _ in results), [json.loads(c["function"]["arguments"]) for c in results[-1][1]]


@pytest.mark.parametrize("step", [1, 3, 999])
@pytest.mark.parametrize(
    ("before", "key", "after"),
    [("<think></think>\n<call>\n", "arguments", "\n</call>"), ("", "parameters", ""), ("[CALLS][", "arguments", "]")],
    ids=["tagged", "bare", "special token and list"],
)
def test_a_templates_own_format_is_found_and_read(before, key, after, step):
    form, arguments = format_of(before, key, after), {"a": '}</call>{"name"'}
    assert (form.is_native, form.arguments_key) == (True, key)
    written = form.opening + json.dumps({"name": "f", key: arguments}) + after
    assert written[re.search(opening_pattern(form), written.encode()).end() :].startswith('{"name"')
    written, thoughts = written.replace("[CALLS]", ""), f'<think>Not {{"name": "f", "{key}": {{}}}}.</think>'
    assert read(form, written, step) == ("", [arguments])
    assert read(form, thoughts + written, step) == (thoughts, [arguments])
    assert read(form, f"Hm <c [.{written}", step) == (
        ("Hm <c [.", [arguments]) if "call" in before else (f"Hm <c [.{written}", [])
    )


@pytest.mark.parametrize(
    "text",
    [
        "a <tool_",
        '<tool_call>{"name": "f", "arguments": {',
        '{"name": "other", "arguments": {}}',
        '{"name": "f"} b',
        'Write {"name": "f", "arguments": {}}',
        '<think><tool_call>{"name": "f", "arguments": {}}',
        '{"name": "f", "arguments": {"a": 1e999}}',
    ],
)
def test_what_is_no_call_stays_content(text):
    assert read(ToolFormat(), text, 2) == (text, [])


def test_a_template_that_drops_tools_is_told_in_text():
    form = ToolFormat.of(tokenizers.byte_level(), None)
    messages, tools = form.for_template([{"role": "system", "content": "Be brief."}], [{"function": {"name": "f"}}])
    [(first, second)] = [[part["text"] for part in each["content"]] for each in messages]
    assert (tools, first) == (None, "Be brief.") and '{"name": "f"}' in second


def test_a_bare_call_may_be_spaced_and_ordered_in_any_way():
    assert read(ToolFormat(), json.dumps({"type": "function", "name": "f", "arguments": {}}, indent=2), 1) == ("", [{}])


def test_roles_alternate_for_a_template_that_has_no_system_role():
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "tool", "tool")]
    messages, _ = ToolFormat.of(tokenizers.byte_level(), template).for_template(chat, [{"function": {"name": "f"}}])
    assert [each["role"] for each in messages] == ["user", "assistant", "user"]
    assert '{"name": "f"}' in messages[0]["content"][-1]["text"]
