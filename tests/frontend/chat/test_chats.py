"""Thoughts and calls through the ranks: in Python, the commands and the server."""

import json
import subprocess

import pytest

import shardwise as sw
from shardwise.frontend.outputs import join
from support.chats import STYLES, TOOLS, Script, fields, tokenizer_with
from support.forking.client import SHARDWISE
from support.serving import serving

pytestmark = pytest.mark.slow

THOUGHT = "Use <function=clock.now></function>?"
CALLS = [{"name": "weather", "arguments": {"city": "12", "days": 3}}, {"name": "clock.now", "arguments": {}}]
_WEATHER = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>"
)
_CLOCK = "<tool_call>\n<function=clock.now>\n</function>\n</tool_call>"
TEXTS = {
    "calls": f"{THOUGHT}\n</think>\n\nWait.\n{_WEATHER}\n{_CLOCK}<|over|>",
    "call": f"{THOUGHT}\n</think>\n\n{_WEATHER}<|over|>",
    "number": f"{THOUGHT}\n</think>\n\n4<|over|>\n<|turn|>user\nAnd?",
    "channels": "<|channel|>analysis<|message|>2+2<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>On",
    "rest": " day<|over|>",
    "special": "a<|q|>\n</think>\n\n<|q|>b<|over|>",
}


@pytest.fixture(scope="module")
def script():
    return Script(tokenizer_with(STYLES["parameter tags"] + "{{ '</think>' if enable_thinking is false }}"), TEXTS)


@pytest.fixture(scope="module")
def folder(script, tmp_path_factory):
    return script.save(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def model(folder):
    with sw.LLM(folder, tp=2) as running:
        yield running


def test_a_thought_and_calls_whole_streamed_and_by_beams(model, script):
    chat = script.asking("calls", tools=TOOLS)
    whole, beams = model.chat(chat, tools=TOOLS), model.chat(chat, tools=TOOLS, num_beams=2, early_stopping=True)
    assert (
        fields(whole)
        == fields(beams)
        == fields(join(list(model.stream(chat, tools=TOOLS))))
        == (THOUGHT, "Wait.", CALLS)
    )
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "Fine"} for each in whole.tool_calls]
    later = model.chat([{"role": "user", "content": "Hi"}, whole.message, *results], tools=TOOLS, max_tokens=1)
    assert all(each in model.tokenizer.decode(later.prompt_token_ids) for each in (THOUGHT, _WEATHER, _CLOCK))


def test_a_chat_stops_at_the_end_of_its_turn_and_a_prompt_does_not(model, script):
    reply = model.chat(script.asking("number"))
    assert (*fields(reply), reply.finish_reason) == (THOUGHT, "4", [], "stop")
    [plain] = model.generate(reply.prompt_token_ids)
    assert plain.reasoning is None and plain.text.endswith("</think>\n\n4\nuser\nAnd?")
    assert fields(model.chat(script.asking("number"), stop=["?", "\n"])) == (THOUGHT, "4", [])
    assert "And?" in model.chat(script.asking("number"), ignore_eos=True, max_tokens=60).text


def test_channels_by_a_template_from_a_file(model, script, tmp_path):
    (path := tmp_path / "mine.jinja").write_text(STYLES["channels"])
    assert fields(model.chat(script.asking("channels", template=path), chat_template=path)) == ("2+2", "4", [])


def test_schemas_and_required_calls_apply_after_the_thought(model, script):
    chat = script.asking("number")
    assert fields(model.chat(chat, json_schema={"type": "integer"})) == (THOUGHT, "4", [])
    assert fields(model.chat(chat, choice=["five"])) == (THOUGHT, "five", [])
    assert fields(model.chat(chat, grammar='root ::= "s" [i] "x"')) == (THOUGHT, "six", [])
    forced = model.chat(script.asking("call", tools=TOOLS), tools=TOOLS, tool_choice="required")
    assert fields(forced) == (THOUGHT, "", CALLS[:1])


def test_special_tokens_stay_in_the_text_if_asked(model, script):
    chat, kept = script.asking("special"), {"skip_special_tokens": False}
    whole = model.chat(chat, **kept)
    assert fields(whole) == fields(join(list(model.stream(chat, **kept)))) == ("a<|q|>", "<|q|>b", [])
    assert fields(model.chat(chat)) == ("a", "b", [])
    assert model.generate(whole.prompt_token_ids, **kept)[0].text == TEXTS["special"]
    assert fields(model.chat(script.asking("calls", tools=TOOLS), tools=TOOLS, **kept)) == (THOUGHT, "Wait.", CALLS)


def test_a_begun_reply_is_continued(model, script):
    assert fields(model.chat(script.asking("rest", [{"role": "assistant", "content": "Good"}]))) == (None, " day", [])


def test_an_empty_prompt_begins_with_the_start_token(text_llm):
    assert text_llm.generate("", max_tokens=4) == text_llm.generate([0], max_tokens=4)


def test_the_server_sends_thoughts_and_calls(folder, script):
    options = {"messages": script.asking("calls", tools=TOOLS), "tools": TOOLS}
    begun = script.asking("rest", [{"role": "assistant", "content": "Good"}])
    with serving(folder) as server:
        thinking, direct = (server.chat(max_tokens=1, **each).usage for each in ({}, {"reasoning_effort": "none"}))
        assert direct.prompt_tokens == thinking.prompt_tokens + 1
        as_in_vllm = {"continue_final_message": True, "add_generation_prompt": False}
        assert server.chat(begun, extra_body=as_in_vllm).choices[0].message.content == " day"
        anew = server.chat(begun, max_tokens=1, extra_body={"add_generation_prompt": True})
        assert anew.usage.prompt_tokens > server.chat(begun, max_tokens=1).usage.prompt_tokens
        [choice] = server.chat(**options).choices
        deltas = [each.choices[0] for each in server.chat(stream=True, **options)]
        [first] = server.chat(parallel_tool_calls=False, **options).choices[0].message.tool_calls
    message, streamed = choice.message, [call for each in deltas for call in each.delta.tool_calls or ()]
    assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, "Wait.")
    for name, whole in [("reasoning", THOUGHT), ("reasoning_content", THOUGHT), ("content", "Wait.")]:
        assert "".join(getattr(each.delta, name, None) or "" for each in deltas) == whole
    for calls in (message.tool_calls, streamed):
        assert [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in calls] == CALLS
    assert [each.index for each in streamed] == [0, 1] and first.function.name == "weather"
    assert choice.finish_reason == deltas[-1].finish_reason == "tool_calls"


def test_the_commands_keep_the_thought_apart(folder, script, tmp_path):
    line = script.asking("number")[0]["content"]
    said = subprocess.run([*SHARDWISE, "chat", folder, "--tp", "1"], input=line, capture_output=True, text=True)
    assert said.stdout == "4\n" and THOUGHT in said.stderr
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"id": 1, "messages": script.asking("calls", tools=TOOLS), "tools": TOOLS}))
    subprocess.run([*SHARDWISE, "generate", folder, "--tp", "1", "--input", source, "--output", target], check=True)
    [output] = json.loads(target.read_text())["outputs"]
    assert (output["reasoning"], output["text"], [c["function"] for c in output["tool_calls"]]) == (
        THOUGHT,
        "Wait.",
        CALLS,
    )
