"""Streamed text: whole characters, and no part of a stop string."""

import random

import pytest

from shardwise.frontend.inputs.prompts import PromptReader
from shardwise.frontend.outputs import OutputProcessor, join
from shardwise.protocol.messages import Request, SamplingMetadata, Update
from support import tokenizers

KINDS = pytest.mark.parametrize("make", [tokenizers.byte_level, tokenizers.byte_fallback])


def force(tokenizer, prompt, tokens, stops=(), at_once=False, min_tokens=0):
    """The pieces that the caller makes of these tokens."""
    reader, request = (
        PromptReader(tokenizer, tokenizers.VOCABULARY, 100),
        Request(0, prompt, SamplingMetadata(min_tokens=min_tokens)),
    )
    assembler, pieces = OutputProcessor(request, 0, stops, reader.decode, reader.skipped), []
    groups = [tokens] if at_once else [[token] for token in tokens]
    for index, group in enumerate(groups):
        pieces.append(assembler.add(Update(0, group, finish_reason="length" if index == len(groups) - 1 else None)))
        if pieces[-1].finish_reason:
            break
    return pieces


@KINDS
@pytest.mark.parametrize("at_once", [False, True])
def test_the_text_continues_a_prompt_that_ends_at_any_byte(make, at_once):
    tokenizer, text = make(), "a é 你好🌶 b 🌶🌶 a  b"
    ids = tokenizer.encode(text)
    for cut in range(2, len(ids)):
        whole = max((tokenizer.decode(ids[1:end]).rstrip("\ufffd") for end in range(1, cut + 1)), key=len)
        pieces = force(tokenizer, ids[:cut], ids[cut:], at_once=at_once)
        assert whole + join(pieces).text == text


@KINDS
def test_a_skipped_special_token_costs_no_space(make):
    tokenizer = make()
    ids = tokenizer.encode("a b a")
    tokens = [each for token in ids[2:] for each in (token, 0)]
    assert join(force(tokenizer, ids[:2], tokens)).text == " b a"


def test_bytes_that_form_no_character_are_shown_as_the_tokenizer_shows_them():
    tokenizer, generator = tokenizers.byte_level(), random.Random(0)
    for _ in range(200):
        tokens = generator.choices(range(2, 261), k=20)
        assert join(force(tokenizer, tokenizer.encode("a"), tokens)).text == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("forced", "stops", "text", "reason", "count"),
    [
        ("DEFGHIJK", ["DEFGHIJ"], "", "stop", 4),
        ("DEFGHIX", ["DEFGHIJ"], "DEFGHIX", "length", 4),
        ("DEFGHI", ["DEFGHIJ"], "DEFGHI", "length", 3),
        ("xDEFG", ["FG", "E"], "xD", "stop", 2),
        ("aaabc", ["aab"], "a", "stop", 4),
        ("a你好b", ["好"], "a你", "stop", 7),
    ],
)
def test_stop_strings_across_tokens(forced, stops, text, reason, count):
    tokenizer = tokenizers.byte_level()
    out = join(force(tokenizer, tokenizer.encode("DEF"), tokenizer.encode(forced)[1:], stops))
    assert (out.text, out.finish_reason, len(out.token_ids)) == (text, reason, count)


def test_a_stop_string_waits_for_min_tokens():
    tokenizer = tokenizers.byte_level()
    assert join(force(tokenizer, [0], tokenizer.encode("a.b.c.d")[1:], ["."], min_tokens=3)).text == "a.b"


def test_streamed_and_whole_results_agree_through_the_ranks(text_llm):
    options = {"max_tokens": 200, "temperature": 1, "seed": 4, "ignore_eos": True, "logprobs": 0}
    [whole] = text_llm.generate("Hello", **options)
    assert whole.text == text_llm.tokenizer.decode(whole.token_ids, skip_special_tokens=True)
    assert join(list(text_llm.stream("Hello", **options))) == whole
    stop = next(whole.text[i : i + 2] for i in range(20, 200) if whole.text[i : i + 2].isascii())
    [cut] = text_llm.generate("Hello", stop=stop, **options)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert text_llm.tokenizer.decode(cut.token_ids).endswith(stop)
    assert len(cut.logprobs) == len(cut.token_ids)
    assert join(list(text_llm.stream("Hello", stop=stop, **options))) == cut


@KINDS
def test_output_cut_within_a_character_keeps_what_came_before(make):
    tokenizer = make()
    ids = tokenizer.encode("a你好🌶")
    for at_once in (False, True):
        assert join(force(tokenizer, ids[:2], ids[2:-2], at_once=at_once)).text.rstrip("\ufffd") == "你好"
        assert len(join(force(tokenizer, ids[:-4], ids[-4:-2], at_once=at_once)).text) <= 2


@KINDS
def test_streamed_and_whole_text_agree_on_any_bytes(make):
    tokenizer, generator = make(), random.Random(0)
    for _ in range(200):
        ids = tokenizer.encode("".join(generator.choices("a b你🌶é", k=10)))
        tokens = [token for token in ids[2:] if generator.random() < 0.9]
        assert join(force(tokenizer, ids[:2], tokens)) == join(force(tokenizer, ids[:2], tokens, at_once=True))


@KINDS
@pytest.mark.parametrize("kind", ["stray", "special", "no token"])
def test_detokenizing_decodes_a_bounded_number_of_tokens_for_each(make, kind, monkeypatch):
    tokenizer, decoded = make(), []
    token = {"stray": tokenizer.encode("é")[-1], "special": 0, "no token": tokenizers.VOCABULARY - 1}[kind]
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: decoded.append(len(ids)) or decode(ids, **options))
    pieces = force(tokenizer, tokenizer.encode("a " * 2000), [token] * 500 + tokenizer.encode("b")[1:])
    assert join(pieces).text.replace(" ", "") == "\ufffd" * 500 * (kind == "stray") + "b"
    assert max(decoded) < 30 and len(decoded) < 3000


@KINDS
def test_a_long_run_of_bytes_after_a_long_prompt(make):
    tokenizer, text = make(), "你好🌶é" * 30
    ids = tokenizer.encode(text)
    for cut in range(100, 113):
        before = ids[1:cut]
        whole = max((tokenizer.decode(before[:end]).rstrip("\ufffd") for end in range(cut - 4, cut)), key=len)
        assert whole + join(force(tokenizer, ids[:cut], ids[cut:])).text == text


def test_a_stop_string_that_is_a_special_token(text_llm):
    [out] = text_llm.generate("a", stop="<s>", logit_bias={0: 100}, max_tokens=5)
    assert (out.token_ids, out.finish_reason) == ([0], "stop")
