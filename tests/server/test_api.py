"""The routes, through the official client."""

import json

import openai
import pydantic
import pytest
from transformers import AutoModelForCausalLM

from support.models import logits_of
from support.serving import CHAT, KEY, statuses_of_fuzzed_requests

HOT = {"temperature": 1.0, "seed": 5, "max_tokens": 12}
HOT_BODY = {"prompt": "a", "max_tokens": 1}


def test_models(server):
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    with pytest.raises(openai.NotFoundError, match="'m'"):
        server.client.completions.create(model="other", prompt="a")


def test_completions_are_those_of_llm_streamed_or_not(server, text_llm):
    prompts, options = ["Hello", "b"], HOT | {"n": 2, "top_p": 0.9, "frequency_penalty": 0.5}
    expected = text_llm.generate(prompts, logit_bias={40: 3}, top_k=30, **options)
    options |= {"logit_bias": {"40": 3}, "extra_body": {"top_k": 30}}
    whole = server.complete(prompts, **options)
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
        (index, each.text, each.finish_reason) for index, each in enumerate(expected)
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, sum(len(e.token_ids) for e in expected))
    *chunks, last = server.complete(prompts, stream=True, stream_options={"include_usage": True}, **options)
    texts = ["".join(each.choices[0].text for each in chunks if each.choices[0].index == i) for i in range(4)]
    assert (texts, last.choices) == ([each.text for each in expected], [])
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (8, whole.usage.total_tokens)


def test_a_chat_has_one_bos_and_takes_parts_and_template_options(server, text_llm):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}]
    plain, options = [{"role": "system", "content": "Hi"}], {"chat_template_kwargs": {"speaker": "bot"}}
    ids = text_llm.tokenizer.apply_chat_template(plain, add_generation_prompt=True, speaker="bot")["input_ids"]
    [expected] = text_llm.generate(ids, max_tokens=7)
    reply = server.chat(parts, max_completion_tokens=7, extra_body=options, store=False, user="u")
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens, ids.count(0)) == (expected.text, len(ids), 1)
    with server.client.chat.completions.stream(model="m", messages=parts, max_tokens=7, extra_body=options) as stream:
        deltas = [each.chunk.choices[0] for each in stream if each.type == "chunk"]
    assert "".join(each.delta.content or "" for each in deltas) == expected.text
    assert (deltas[0].delta.role, deltas[-1].finish_reason) == ("assistant", "length")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_batch_of_ids_as_transformers_does(max_tokens, server, text_folder):
    model, prompts = AutoModelForCausalLM.from_pretrained(text_folder), [[0, 41, 70, 71], [9, 200, 1, 5, 90]]
    reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, logit_bias={"1": 100})
    assert reply.usage.completion_tokens == 2 * max_tokens
    for choice, ids in zip(reply.choices, prompts, strict=True):
        ids, table = ids + [1] * max_tokens, choice.logprobs
        expected = logits_of(model, ids).log_softmax(-1)[:-1]
        assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
        assert table.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
        best = [max(each.values()) for each in table.top_logprobs[1:]]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


def test_characters_of_several_tokens_are_streamed_whole(server):
    forced = {"extra_body": {"choice": ["a é 你好 🌶"]}, "max_tokens": 30}
    assert [each.choices[0].text for each in server.complete("x", stream=True, **forced)] == [*"a é 你好 🌶", ""]
    table = server.complete("xy", echo=True, logprobs=0, **forced).choices[0].logprobs
    assert table.tokens[:7] == ["<s>", "x", "y", "a", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert table.text_offset[:8] == [0, 0, 1, 2, 3, 4, 5, 5]
    entries = server.chat(logprobs=True, top_logprobs=3, **forced).choices[0].logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode() == "a é 你好 🌶"
    for entry in entries:
        first, second, third = (each.logprob for each in entry.top_logprobs)
        assert first >= second >= third and first >= entry.logprob


@pytest.mark.parametrize(
    ("forced", "max_tokens", "text", "reason"),
    [("DEFGHIJK", 9, "", "stop"), ("DEFGHIX", 4, "DEFGHIX", "length"), ("DEFGHIJ", 3, "DEFGHI", "length")],
)
def test_a_stop_string_across_tokens(forced, max_tokens, text, reason, server):
    options = {"extra_body": {"choice": [forced]}, "stop": "DEFGHIJ", "max_tokens": max_tokens}
    options["logit_bias"] = {"259": 100, "260": 100}  # DEF and HI
    [whole], pieces = server.complete("x", **options).choices, list(server.complete("x", stream=True, **options))
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert ("".join(each.choices[0].text for each in pieces), pieces[-1].choices[0].finish_reason) == (text, reason)


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=2, le=8)


class Owner(pydantic.BaseModel):
    pet: Pet
    happy: bool


def test_response_format(server):
    reply = server.client.chat.completions.parse(model="m", messages=CHAT, response_format=Owner, n=3, temperature=1)
    assert all(isinstance(each.message.parsed, Owner) for each in reply.choices)
    closing = {"94": 100}  # }
    assert server.chat(response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content == "{}"


TOOLS = [{"type": "function", "function": {"name": "wait"}}, openai.pydantic_function_tool(Owner, name="adopt")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_tool_call_fits_its_schema_and_can_be_answered(stream, server):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "adopt"}}}
    if stream:
        with server.client.chat.completions.stream(model="m", messages=CHAT, **options) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = server.chat(**options).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content or None) == ("tool_calls", "adopt", None)
    Owner.model_validate_json(call.function.arguments)
    sizes = [
        server.chat([*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}], max_tokens=1)
        for result in ("a", "abc")
    ]
    assert sizes[1].usage.prompt_tokens - 2 == sizes[0].usage.prompt_tokens > len(call.function.arguments)


def test_calls_that_the_model_makes_by_itself(server):
    call = '<tool_call>\n{"name": "wait", "arguments": {"n": %d}}\n</tool_call>'
    options = {"tools": TOOLS[:1], "extra_body": {"choice": [f"So.{call % 1}\n{call % 2}"]}}
    message = server.chat(**options).choices[0].message
    assert (message.content, [each.function.arguments for each in message.tool_calls]) == (
        "So.",
        ['{"n": 1}', '{"n": 2}'],
    )
    assert len(server.chat(parallel_tool_calls=False, **options).choices[0].message.tool_calls) == 1
    assert server.chat(tool_choice="none", **options).choices[0].message.tool_calls is None


def test_what_other_clients_send(server):
    assert (
        server.complete("a", top_p=0, temperature=2, max_tokens=4.0).choices
        == server.complete("a", max_tokens=4).choices
    )
    loose = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}}
    assert server.chat(tools=[*TOOLS, loose], max_tokens=1).usage.completion_tokens == 1


def nested(depth):
    return b'{"messages": [{"role": "user", "content": "a", "x": %s%s}]}' % (b"[" * depth, b"]" * depth)


@pytest.mark.parametrize(
    ("route", "body", "status", "named"),
    [
        ("completions", {"suffix": "x"}, 400, "suffix"),
        ("completions", {"best_of": 3}, 400, "best_of"),
        ("completions", {"typical_p": 0.5}, 400, "typical_p is not supported"),
        ("completions", {"temperature": "hot"}, 400, "temperature"),
        ("completions", {"n": 129}, 400, "128"),
        ("completions", {"prompt": ["a"] * 2049}, 400, "2048"),
        ("completions", {"prompt": ["a"] * 2048, "n": 3}, 400, "4096"),
        ("completions", {"prompt": [[5] * 1000] * 11, "n": 100, "echo": True}, 400, "1,048,576"),
        ("completions", {"prompt": [999]}, 400, "vocabulary"),
        ("completions", {"prompt": "\ud800"}, 400, "text"),
        ("completions", {"prompt": "a" * 2000}, 400, "context_length_exceeded"),
        ("completions", {"choice": ["a" * 600_000]}, 400, "524,288"),
        ("completions", b'{"prompt": "a", "top_p": NaN}', 400, "top_p"),
        ("completions", b"{", 400, "JSON"),
        ("completions", {"mirostat": 2}, 400, "mirostat is not supported"),
        ("completions", {"repeat_penalty": 2, "repetition_penalty": 1}, 400, "repeat_penalty and repetition_penalty"),
        ("completions", {"guided_regex": "a", "structured_outputs": {"choice": ["a"]}}, 400, "structured_outputs"),
        ("completions", {"structured_outputs": {"structural_tag": "a"}}, 400, "structured_outputs.structural_tag"),
        ("chat/completions", {"documents": [{"text": "a"}]}, 400, "documents"),
        ("chat/completions", {"web_search_options": {}}, 400, "web_search_options"),
        ("chat/completions", {"modalities": ["audio"]}, 400, "modalities"),
        ("chat/completions", {"tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "content"),
        ("chat/completions", nested(5000), 400, "body"),
        ("embeddings", b'{"input": "a"}', 400, "embeddings"),
        ("assistants", {}, 404, "no route /v1/assistants. The API has /v1/chat/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(route, body, status, named, server):
    if isinstance(body, dict):
        body = ({"messages": CHAT} if "chat" in route else HOT_BODY) | body
    answer = server.fetch(f"/v1/{route}", body)
    assert (answer[0], set(json.loads(answer[1])["error"])) == (status, {"message", "type", "param", "code"})
    assert named in answer[1]


def test_a_large_body_is_refused_before_it_is_read(server):
    assert server.fetch("/v1/completions", b"", **{"Content-Length": str(33 << 20)})[0] == 413


def test_the_key_guards_all_but_health_and_the_page(server):
    for path in ["/v1/models", "/metrics", "/status", "/openapi.json", "/nothing"]:
        assert [server.fetch(path, key=key)[0] for key in ("", KEY[:-1], "é")] == [401] * 3
    for path in ["/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"]:
        assert server.fetch(path, HOT_BODY, key="")[0] == 401
    assert [server.fetch(path, key="")[0] for path in ("/", "/health")] == [200, 200]


@pytest.mark.parametrize(
    ("path", "sound"),
    [
        pytest.param("/v1/completions", {"prompt": "a"}, marks=pytest.mark.exhaustive),
        ("/v1/chat/completions", {"messages": CHAT}),
        pytest.param("/v1/responses", {"input": "a"}, marks=pytest.mark.exhaustive),
        pytest.param("/v1/messages", {"messages": CHAT}, marks=pytest.mark.exhaustive),
        pytest.param("/tokenize", {"prompt": "a"}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(path, sound, server):
    assert {200, 400} <= statuses_of_fuzzed_requests(server, path, sound, max_tokens=2) <= {200, 400, 404}


def test_anthropics_routes_have_its_key_header_and_its_error_shape(server):
    status, text = server.fetch("/v1/messages", {}, key="wrong", **{"x-api-key": "wrong too"})
    assert (status, json.loads(text)["type"], json.loads(text)["error"]["type"]) == (
        401,
        "error",
        "authentication_error",
    )
    assert server.fetch("/v1/models", key="wrong", **{"x-api-key": KEY})[0] == 200
