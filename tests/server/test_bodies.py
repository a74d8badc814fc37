"""Counting a body's values before it is parsed, and writing replies in pieces."""

import json
import random
from types import SimpleNamespace

import pytest

from shardwise.server import bodies, limits
from shardwise.server.api_error import ApiError
from shardwise.server.completions import read_completion
from shardwise.server.schemas import ChatRequest, CompletionRequest


def random_value(generator, depth):
    def text():
        return "".join(generator.choices('\\\\"",[{é\n', k=generator.randrange(6)))

    items = range(generator.randrange(5))
    match generator.randrange(4 if depth else 2):
        case 0:
            return generator.choice([1, 2.5, None])
        case 1:
            return text()
        case 2:
            return [random_value(generator, depth - 1) for _ in items]
    return {text(): random_value(generator, depth - 1) for _ in items}


def objects_in(value):
    inside = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, str | list | dict) + sum(map(objects_in, inside))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_marks_in_strings_never_count_wherever_the_slices_end(size, monkeypatch):
    monkeypatch.setattr(bodies, "_SLICE_BYTES", size)
    generator = random.Random(size)
    for _ in range(100):
        body = {
            "messages": [{"role": "user", "content": "a"}],
            "chat_template_kwargs": {"a": random_value(generator, 4)},
        }
        monkeypatch.setattr(limits, "BODY_OBJECTS", objects_in(body))
        read = bodies.read_body(ChatRequest, bytearray(json.dumps(body).encode()))
        assert read.chat_template_kwargs == body["chat_template_kwargs"]
        monkeypatch.setattr(limits, "BODY_OBJECTS", objects_in(body) - 1)
        with pytest.raises(ApiError, match="strings, lists and objects"):
            bodies.read_body(ChatRequest, bytearray(json.dumps(body).encode()))


@pytest.mark.parametrize(("item", "named"), [(b"12345,", "2,097,152 values"), (b"[],", "524,288 strings, lists")])
def test_too_many_values_are_refused_unparsed(item, named, monkeypatch):
    raw = bytearray(b'{"prompt": [%s1]}' % (item * (30_000_000 // len(item))))
    monkeypatch.setattr(json, "loads", lambda *_, **__: pytest.fail("it was parsed"))
    with pytest.raises(ApiError, match=named):
        bodies.read_body(CompletionRequest, raw)


def test_a_long_text_full_of_marks_is_read_even_after_a_byte_order_mark():
    prompt = '[{",' * 2_200_000
    assert bodies.read_body(CompletionRequest, bytearray(json.dumps({"prompt": prompt}), "utf-8-sig")).prompt == prompt


def test_prompts_are_read_only_up_to_the_limit_of_their_tokens(monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_TOKENS", 10)
    read = []
    generator = SimpleNamespace(read_prompt=lambda text, *_: read.append(text) or SimpleNamespace(ids=list(text)))
    with pytest.raises(ApiError, match="10 tokens together"):
        read_completion(CompletionRequest(prompt=["abcde"] * 100), generator, "m")
    assert len(read) == 3


def test_the_pieces_of_a_reply_are_its_json(monkeypatch):
    monkeypatch.setattr(bodies, "_SLICE_ITEMS", 2)
    generator = random.Random(0)
    for _ in range(300):
        value = {"choices": [random_value(generator, 4) for _ in range(2)]}
        assert "".join(bodies.encoded(value)) == json.dumps(value)
    assert max(map(len, bodies.encoded({"data": [{"embedding": [0.5] * 100}]}))) < 20
