"""Structured output, from a model with random weights that would never keep to a grammar by itself."""

import json
import re
from typing import Annotated, Literal

import jsonschema_rs
import pydantic
import pytest

import shardwise as sw
from support import tokenizers
from support.cuda import on_ranks
from support.models import logits_of, saved, tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
    },
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", "你好", None]}},
}
HOT = {"temperature": 1.5, "seed": 0, "n": 8}


def chain(links):
    definitions = {f"a{i}": {"type": "array", "items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(links)}
    return {"$ref": "#/$defs/a0", "$defs": definitions | {f"a{links}": {"type": "null"}}}


def test_large_grammars_within_the_limits(text_llm):
    labels = [f"label {i}" for i in range(5000)]
    assert text_llm.generate("a", choice=labels)[0].text in labels
    assert text_llm.generate("a", json_schema=chain(370), max_tokens=1)[0].text == "["


def optional_keys(names):
    return {"type": "object", "properties": {f"key{name}": {"type": "null"} for name in names}}


@pytest.mark.parametrize("count", [600, 1024])
def test_an_object_of_many_optional_keys_is_written_to_its_end(count, text_llm):
    inner = optional_keys(range(count)) | {"additionalProperties": False}
    schema = {"properties": {"a": inner}, "required": ["a"], "type": "object", "additionalProperties": False}
    [close] = text_llm.tokenizer.encode("}", add_special_tokens=False)
    [out] = text_llm.generate("a", json_schema=schema, temperature=1.5, seed=0, logit_bias={close: -30})
    assert len(json.loads(out.text)["a"]) > 1
    jsonschema_rs.validate(schema, json.loads(out.text))


def test_a_schema_that_compiles_slowly_is_refused_without_compiling_it_here(text_llm, monkeypatch):
    monkeypatch.setattr("shardwise.protocol.grammar_compiler.SLOWEST_START", 0.002)
    monkeypatch.setattr(
        "shardwise.protocol.grammar_compiler.Grammars.try_out", lambda *_: pytest.fail("it was compiled")
    )
    merged = [optional_keys(range(start, start + 100)) for start in range(0, 10_000, 100)]
    with pytest.raises(ValueError, match="too complex"):
        text_llm.generate("a", json_schema={"type": "object", "allOf": merged})


def test_a_slow_grammar_is_refused_each_time(text_llm, monkeypatch):
    monkeypatch.setattr("shardwise.protocol.grammar_compiler.SLOWEST_START", 0.01)
    for _ in range(2):
        with pytest.raises(ValueError, match="too complex"):
            text_llm.generate("a", regex="a?" * 2000)


def test_json_follows_the_schema(text_llm):
    outs = text_llm.generate("a", json_schema=SCHEMA, **HOT)
    assert len({out.text for out in outs}) == 8
    for out in outs:
        assert out.finish_reason == "stop"
        jsonschema_rs.validate(SCHEMA, json.loads(out.text))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_a_pydantic_model_or_adapter_is_a_schema(text_llm):
    texts = [out.text for out in text_llm.generate("a", json_schema=Home, **HOT | {"n": 16})]
    homes = list(map(Home.model_validate_json, texts))
    assert {type(home.pet) for home in homes} == {Cat, Dog}
    assert [home.model_dump() for home in homes] == list(map(json.loads, texts))  # no other keys
    pair = pydantic.TypeAdapter(Annotated[list[Dog], pydantic.Field(min_length=2, max_length=2)])
    assert pair.validate_json(text_llm.generate("a", json_schema=pair)[0].text) == [Dog(kind="dog")] * 2


@pytest.mark.parametrize(
    ("grammar", "language"),
    [
        ('# Plurals\nroot ::= start "s"\nstart ::= [st]{1,2}', {"ss", "ts", "sss", "sts", "tss", "tts"}),
        ('root ::= word "s" | "(" no\nword ::= "s" "s"?\nno ::= ")" | "x" no{0}', {"ss", "sss", "()", "(x"}),
        (r'root ::= "\u00e9\x41\"\[\n" | [\u4f60/] | ', {'éA"[\n', "你", "/", ""}),
        ('start: answer "!"\nanswer: /[ab]/ | %json {"const": 1}', {"a!", "b!", "1!"}),
    ],
    ids=["regular", "recursive", "escapes", "lark"],
)
def test_a_grammar_gives_all_of_its_language_and_no_more(grammar, language, text_llm):
    outs = text_llm.generate("a", grammar=grammar, temperature=100, seed=0, n=96, max_tokens=20)
    assert {(out.text, out.finish_reason) for out in outs} == {(text, "stop") for text in language}


def test_regex_choice_and_free_text_share_a_batch(text_llm):
    choices = ["yes", "yes, 🌶", 'a "b"\\', "/x|y/\n"]
    params = [
        sw.SamplingParams(regex=r"[0-9]{2,4}/[a-c]{1,5}!"),
        sw.SamplingParams(choice=choices, logit_bias={1: 2.0}),
        sw.SamplingParams(),
    ]
    texts = [out.text for out in text_llm.generate(["a"] * 3, params, max_tokens=60, **HOT | {"n": 24})]
    assert all(re.fullmatch(r"[0-9]{2,4}/[a-c]{1,5}!", text) for text in texts[:24])
    assert set(texts[24:48]) == set(choices)
    assert texts[48:] == [out.text for out in text_llm.generate("a", max_tokens=60, **HOT | {"n": 24})]


@pytest.mark.parametrize("options", [{"tp": 3}, on_ranks(2)], ids=["cpu", "cuda"])
def test_greedy_takes_the_best_allowed_token_of_a_vocabulary_with_padding(options, tmp_path):
    model, tokenizer = tiny(vocab_size=300, num_hidden_layers=1), tokenizers.byte_fallback()
    tokenizer.save_pretrained(tmp_path)
    digits, ids = tokenizer.convert_tokens_to_ids([f"<0x3{digit}>" for digit in range(10)]), [0, 259]
    for _ in range(2):
        ids.append(digits[logits_of(model, ids)[-1, digits].argmax()])
    with sw.LLM(saved(model, tmp_path), **options) as llm:
        assert llm.generate(ids[:2], regex="[0-9]{2}")[0].token_ids == [*ids[2:], 1]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"regex": "("}, "regex"),
        ({"regex": r"(a)\1"}, "regex"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema"),
        ({"json_schema": chain(3000)}, "references"),
        ({"json_schema": {"items": optional_keys(range(10_000))}}, "10,000 optional keys"),
        ({"regex": "a?" * 5000}, "8,192"),
        ({"grammar": "json.gbnf"}, "text of a grammar"),
        ({"grammar": "root ::= other"}, "no rule named other"),
        ({"grammar": 'a ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= "a'}, "grammar.*line 1"),
        ({"grammar": "start: other"}, "grammar.*other"),
        ({"grammar": "root ::= " + "(" * 5000}, "grammar"),
        ({"grammar": "start: a0\n" + "".join(f'a{i}: "a" a{i + 1}\n' for i in range(12_000))}, "grammar"),
        ({"json_schema": int}, "Pydantic"),
        ({"regex": "a", "bad_words": ["b"]}, "bad_words"),
        ({"cls": 1}, "cls"),
        ({"choice": "yes"}, "choice"),
        ({"choice": ["a"], "regex": "a"}, "together"),
        ({"choice": ["a"], "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_kept_is_refused(options, named, text_llm):
    with pytest.raises(ValueError, match=named):
        text_llm.generate("a", **options)


def test_a_vast_text_that_is_certain_is_not_worked_out_ahead(text_llm):
    assert text_llm.generate("a", regex="b{1000000000}", max_tokens=3)[0].text == "bbb"
    for grammar in ('root ::= "b"{1000000000}', 'root ::= "b"{1000000} root', "start: /b{1000000000}/"):
        assert text_llm.generate("a", grammar=grammar, max_tokens=3)[0].text == "bbb"
