"""/v1/messages, through the official client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse

from shardwise.server.messages.request import CountRequest
from support.serving import CHAT, KEY

WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
THINKS = {"type": "adaptive"}
CACHED = {"cache_control": {"type": "ephemeral"}}


def create(server, stream, max_tokens=300, **options):
    if not stream:
        return server.anthropic.messages.create(model="m", max_tokens=max_tokens, **options)
    with server.anthropic.messages.stream(model="m", max_tokens=max_tokens, **options) as events:
        return events.get_final_message()


def input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prefill", [[], [{"role": "assistant", "content": "Well,"}]], ids=["turn", "prefill"])
def test_a_message_is_the_chats(stream, prefill, server, text_llm):
    sampling = {"temperature": 1.0, "top_k": 40, "seed": 3}
    expected = text_llm.chat([{"role": "system", "content": "Be brief."}, *CHAT, *prefill], max_tokens=9, **sampling)
    given = {"system": "Be brief.", "messages": CHAT + prefill}
    message = create(server, stream, 9, extra_body=sampling, **given)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    count = server.anthropic.messages.count_tokens(model="m", **given).input_tokens
    assert count == input_tokens(message) == len(expected.prompt_token_ids)


def test_what_claude_code_sends_stays_in_the_prefix_cache(server, text_llm):
    rules, note = "Some rules. " * 10, {"role": "system", "content": "A note"}

    def send(nonce):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={nonce};"}
        return server.anthropic.beta.messages.create(
            model="m",
            max_tokens=2,
            betas=["context-management-2025-06-27"],
            system=[billing, {"type": "text", "text": rules} | CACHED],
            messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"} | CACHED]}, note],
            metadata={"user_id": "a"},
            thinking=THINKS,
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )

    first, second = send("a1"), send("b2")
    expected = text_llm.chat([{"role": "system", "content": rules}, *CHAT, note], max_tokens=1)
    assert input_tokens(first) == input_tokens(second) == len(expected.prompt_token_ids)
    assert first.usage.cache_read_input_tokens < 32 and second.usage.cache_read_input_tokens > len(rules)


class Pet(pydantic.BaseModel):
    happy: bool


def test_a_format_and_a_forced_call(server):
    parsed = server.anthropic.messages.parse(model="m", max_tokens=50, messages=CHAT, output_format=Pet)
    assert isinstance(parsed.parsed_output, Pet) and parsed.stop_reason == "end_turn"
    tools = [WEATHER, {"name": "adopt", "input_schema": Pet.model_json_schema()} | CACHED]
    message = create(server, True, messages=CHAT, tools=tools, tool_choice={"type": "tool", "name": "adopt"})
    assert (message.stop_reason, message.content[0].name) == ("tool_use", "adopt")
    Pet.model_validate(message.content[0].input)


def test_a_chat_beyond_the_context_is_counted_and_one_that_fills_it_says_so(server):
    long, almost = ([{"role": "user", "content": "a" * size}] for size in (5000, 1000))
    assert server.anthropic.messages.count_tokens(model="m", messages=long).input_tokens > 5000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(server, True, messages=long)
    message = create(server, False, messages=almost, extra_body={"logit_bias": {"70": 100}})
    assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.slow
@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_thinking_and_calls_come_as_blocks_and_can_be_sent_back(stream, scripted_server, script):
    server, chat = scripted_server, script.asking("calls", tools=[{"name": "weather"}])
    made = [{"function": {"name": "weather", "arguments": {"city": "Rome"}}}] * 2
    reply = {"role": "assistant", "reasoning_content": "Think.", "content": "Wait.", "tool_calls": made}
    body = {"messages": [*chat, reply, *[{"role": "tool", "content": "Sunny"}] * 2]}
    for display, shown in [("summarized", "Think."), ("omitted", "")]:
        message = create(server, stream, messages=chat, tools=[WEATHER], thinking=THINKS | {"display": display})
        thought, said, *calls = message.content
        assert (thought.thinking, said.text, message.stop_reason) == (shown, "Wait.", "tool_use")
        assert [(each.name, each.input) for each in calls] == [("weather", {"city": "Rome"})] * 2
        assert message.usage.output_tokens_details.thinking_tokens == len("Think.\n") + 1
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Sunny"} for each in calls]
        later = [*chat, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        count = server.anthropic.messages.count_tokens(model="m", messages=later, thinking=THINKS)
        assert count.input_tokens == json.loads(server.fetch("/tokenize", body)[1])["count"]
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(create(server, stream, messages=chat, tools=[WEATHER], thinking=THINKS, tool_choice=one).content) == 3


@pytest.mark.slow
@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_thinking_is_off_unless_asked_for_and_ends_at_its_budget(stream, scripted_server, script):
    [said] = create(scripted_server, stream, messages=script.asking("direct")).content
    assert said.text == "Done"
    budget = {"type": "enabled", "budget_tokens": 5}
    thought, said = create(scripted_server, stream, messages=script.asking("closed"), thinking=budget).content
    assert (thought.thinking, said.text) == ("12345", "Done")
    cut = create(scripted_server, stream, 9, messages=script.asking("closed"), thinking=budget)
    assert (cut.content[1].text, cut.stop_reason, cut.usage.output_tokens) == ("Do", "max_tokens", 9)
    stopped = create(scripted_server, stream, messages=script.asking("answer"), thinking=THINKS, stop_sequences=["."])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == ("Yes", "stop_sequence", ".")


def test_a_results_image_follows_all_the_results_as_the_users():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    content = [
        {"type": "tool_result", "tool_use_id": "a", "content": [image]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": True},
        document,
    ]
    messages = CountRequest.model_validate({"messages": [{"role": "user", "content": content}]}).as_chat().messages
    assert [
        (each.role, [part.get("text") or part["image_url"]["url"] for part in each.content]) for each in messages
    ] == [("tool", []), ("tool", ["Error:", "No"]), ("user", ["data:image/png;base64,AA==", "T", "D"])]


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"model": "other"}, 404, "'other'"),
        ({"temperature": -1}, 400, "temperature"),
        (saying({"type": "text"}), 400, "messages.0.content.0: the type text needs text"),
        (saying({"type": "tool_use", "id": "a", "name": "f"}), 400, "messages.0.content.0: a block of type tool_use"),
        (saying({"type": "image", "source": {"type": "url", "url": "a"}}), 400, "messages.0.content.0.source: the"),
        (saying({"type": "document", "source": {"type": "base64", "media_type": "", "data": ""}}), 400, "0.source"),
        (saying({"type": "search_result", "content": [], "citations": {"enabled": True}}), 400, "citations"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "tools.0: the type 'web_search"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, 400, "context_management.edits.0.type"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers is not supported"),
        ({"stop_sequences": ["a"] * 65}, 400, "stop_sequences"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(body, status, named, server):
    answer = server.fetch("/v1/messages", {"messages": CHAT, "max_tokens": 1} | body)
    assert answer[0] == status and named in ErrorResponse.model_validate_json(answer[1]).error.message


def test_the_key_comes_in_either_header(server):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key=KEY[:-1]).messages.count_tokens(model="m", messages=CHAT)
    assert server.fetch("/v1/messages/count_tokens?beta=true", {"messages": CHAT})[0] == 200
