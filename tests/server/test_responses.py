"""/v1/responses, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response

from shardwise.server import limits
from shardwise.server.responses.store import ResponseStore, Stored

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"},
}
LETTERS = {"logit_bias": {str(token): 20 for token in range(66, 92)}}  # so that a reply survives being sent back


def create(server, stream, **options):
    """The response, which a stream's events must add up to."""
    if not stream:
        return server.responses.create(model="m", **options)
    events = list(server.responses.create(model="m", stream=True, **options))
    response = events[-1].response
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [each.item for each in events if each.type == "response.output_item.done"] == response.output
    for item in response.output:
        parts = getattr(item, "content", None) or getattr(item, "summary", None)
        text = parts[0].text if parts else getattr(item, "arguments", None) or item.input
        assert "".join(each.delta for each in events if hasattr(each, "delta") and each.item_id == item.id) == text
    return response


def chat_tools(*names):
    return [{"name": name} for name in names]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_the_chats_and_the_next_goes_on_from_it(stream, server, text_llm):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    options = {"max_output_tokens": 20, "temperature": 1, "extra_body": {"seed": 3} | LETTERS}
    sampling = {"max_tokens": 20, "temperature": 1, "seed": 3, "logit_bias": dict.fromkeys(range(66, 92), 20)}
    first, expected = (
        create(server, stream, instructions="Be brief.", input="Hi", **options),
        text_llm.chat(chat, **sampling),
    )
    assert (first.output_text, first.usage.input_tokens) == (expected.text, len(expected.prompt_token_ids))
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert server.responses.retrieve(first.id) == first

    more = {"role": "user", "content": "And?"}
    expected = text_llm.chat([chat[1], expected.message, more], **sampling)  # instructions are not carried over
    for given in [
        {"previous_response_id": first.id, "input": "And?"},
        {"input": [chat[1], *first.output, more], "store": False},
        {"input": [chat[1], {"type": "item_reference", "id": first.output[0].id}, more]},
    ]:
        later = create(server, stream, **given, **options)
        assert (later.output_text, later.usage.input_tokens) == (expected.text, len(expected.prompt_token_ids))
    assert later.usage.input_tokens_details.cached_tokens >= 32
    count = server.responses.input_tokens.count(model="m", previous_response_id=later.id, input="x")
    assert count.input_tokens > later.usage.input_tokens + 20


def test_what_is_deleted_or_not_stored_is_not_found(server):
    kept, unkept = (create(server, False, input="a", max_output_tokens=1, store=each) for each in (True, False))
    server.responses.delete(kept.id)
    for key in (kept.id, unkept.id):
        with pytest.raises(openai.NotFoundError):
            server.responses.retrieve(key)
        with pytest.raises(openai.BadRequestError, match=key) as raised:
            create(server, False, input="a", previous_response_id=key)
        assert raised.value.code == "previous_response_not_found"


def test_the_store_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 100)
    monkeypatch.setattr(limits, "STORED_RESPONSES", 4)
    store = ResponseStore()
    for key, size in zip("abcde", [30, 30, 30, 30, 101], strict=True):
        store.put(key, Stored("x" * (size - 1), "y"))
        store.get("a")
    assert [key for key in "abcde" if store.get(key)] == ["a", "c", "d"]
    for key in "fg":
        store.put(key, Stored("", "y"))
    assert [key for key in "acdfg" if store.get(key)] == ["c", "d", "f", "g"]


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=2, le=8)


def test_the_clients_helpers_parse_a_format_and_a_forced_call(server):
    responses = server.client.responses
    with responses.stream(model="m", input="Hi", text_format=Pet) as events:
        assert isinstance(events.get_final_response().output_parsed, Pet)
    tools, choice = [WEATHER, openai.pydantic_function_tool(Pet)], {"type": "function", "name": "Pet"}
    with responses.stream(model="m", input="Hi", tools=tools, tool_choice=choice) as events:
        [call] = events.get_final_response().output
    assert isinstance(call.parsed_arguments, Pet)
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"}}
    [call] = create(server, True, input="Hi", tools=[digits], tool_choice="required").output
    assert call.type == "custom_tool_call" and len(call.input) == 3 and call.input.isdigit()


def test_log_probabilities(server):
    [part] = create(server, True, input="Hi", max_output_tokens=4, top_logprobs=2, extra_body=LETTERS).output[0].content
    expected = server.chat(max_tokens=4, logprobs=True, top_logprobs=2, extra_body=LETTERS).choices[0].logprobs.content
    assert [(each.token, len(each.top_logprobs)) for each in part.logprobs] == [(each.token, 2) for each in expected]
    assert [each.logprob for each in part.logprobs] == pytest.approx([each.logprob for each in expected], abs=1e-4)


def test_truncation_drops_the_oldest_turns_only_if_asked(server):
    turns = [{"role": role, "content": role[0] * 200} for role in ["user", "assistant"] * 4 + ["user"]]
    rule, options = {"role": "developer", "content": "A rule"}, {"max_output_tokens": 2}
    with pytest.raises(openai.BadRequestError, match="input has 1900 tokens"):
        create(server, False, input=[rule, *turns], **options)
    cut = create(server, False, input=[rule, *turns], truncation="auto", **options)
    assert cut.usage.input_tokens == create(server, False, input=[rule, *turns[-3:]], **options).usage.input_tokens


@pytest.mark.slow
@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_reasoning_and_calls_come_as_items_and_can_be_sent_back(stream, scripted_server, script):
    server, chat = scripted_server, script.asking("calls", tools=chat_tools("weather"))
    response = create(server, stream, input=chat, tools=[WEATHER], include=["reasoning.encrypted_content"])
    thought, said, *calls = response.output
    assert (thought.content[0].text, said.content[0].text, response.status) == ("Think.", "Wait.", "completed")
    assert [(each.name, each.arguments) for each in calls] == [("weather", '{"city": "Rome"}')] * 2
    assert response.usage.output_tokens_details.reasoning_tokens == len("Think.\n") + 1

    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Sunny"} for each in calls]
    made = [{"function": {"name": "weather", "arguments": each.arguments}} for each in calls]
    reply = {"role": "assistant", "reasoning_content": "Think.", "content": "Wait.", "tool_calls": made}
    body = {"messages": [*chat, reply, *[{"role": "tool", "content": "Sunny"}] * 2]}
    expected = json.loads(server.fetch("/tokenize", body)[1])["count"]
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    for given in [
        {"input": [*chat, *response.output, *results]},
        {"input": [*chat, opaque, said, *calls, *results]},
        {"input": results, "previous_response_id": response.id},
    ]:
        assert server.responses.input_tokens.count(model="m", **given).input_tokens == expected
    assert len(create(server, stream, input=chat, tools=[WEATHER], parallel_tool_calls=False).output) == 3
    [thought, _] = create(server, stream, input=script.asking("answer"), reasoning={"summary": "auto"}).output
    assert (thought.summary[0].text, thought.content) == ("Think.", [])


@pytest.mark.slow
def test_what_codex_sends(scripted_server, script):
    [asked] = script.asking("other calls", tools=chat_tools("maps__weather", "patch"))
    maps = {"type": "namespace", "name": "maps", "description": "Places", "tools": [WEATHER | {"strict": False}]}
    body = {
        "model": "m",
        "instructions": "",
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": asked["content"]}]}],
        "tools": [maps, PATCH, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "reasoning": None,
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "a"},
    }
    name, data = scripted_server.fetch("/v1/responses", body)[1].split("\n")[-4:-2]
    response = Response.model_validate(json.loads(data.removeprefix("data: "))["response"])
    call, patch = response.output
    assert (name, call.namespace, call.name) == ("event: response.completed", "maps", "weather")
    assert (patch.type, patch.input, len(response.tools)) == ("custom_tool_call", "+ a", 2)


@pytest.mark.parametrize(
    ("body", "param", "named"),
    [
        ({"input": [{"role": "user"}]}, "input.0", "needs content"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0", "input_file"),
        ({"input": [{"type": "web_search_call"}]}, "input.0", "web_search_call"),
        ({"input": [{"id": "msg_0_0"}]}, "input.0.id", "not found"),
        ({"input": []}, "input", "at least one"),
        ({"tools": [{"type": "web_search"}]}, "tools", "no tools of its own"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "tools.0", "no tools of its own"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "'f'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "a"}, "conversation", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"metadata": {"a": "a" * 600_000}}, "metadata", "524,288"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(body, param, named, server):
    status, text = server.fetch("/v1/responses", {"input": "a"} | body)
    error = json.loads(text)["error"]
    assert (status in (400, 404), error["param"]) == (True, param) and named in error["message"]
