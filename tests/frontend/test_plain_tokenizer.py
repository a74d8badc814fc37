"""The stand-in for a transformers tokenizer agrees with it, and hands over to it where it might not."""

import pytest
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from shardwise.errors import InvalidArgument
from shardwise.frontend.reopening import jinja
from shardwise.frontend.reopening.tokenizer import PlainTokenizer
from shardwise.frontend.reopening.tokenizer_check import describe
from support import tokenizers
from support.chats import ASK, NO_CALLS, STYLES, TOOLS, Conversation, tokenizer_with
from support.models import SMOLLM

CALL = {"id": "call00001", "function": {"name": "weather", "arguments": {"city": "Zürich <|over|>", "days": 2}}}
HISTORY = [
    {"role": "system", "content": " Be brief. "},
    *ASK,
    {"role": "assistant", "content": None, "reasoning": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "</s> 🦜", "tool_call_id": "call00001", "name": None},
    {"role": "assistant", "content": "Rain."},
    {"role": "user", "content": [{"type": "text", "text": "DEF\n"}]},
]
EVERY_FEATURE = """{% set seen = namespace(count=0) %}
  {% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}{% set seen.count = seen.count + 1 %}
    {% generation %}{{ dict(role=m.role, said=m.content) | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
  {% endfor %}
{{ seen.count }}{{ strftime_now('%Y') | length }}{{ documents }}{{ speaker }}"""
TEMPLATES = STYLES | {"no calls": NO_CALLS, "every feature": EVERY_FEATURE}
TEMPLATES["several"] = {"default": STYLES["Python"], "tool_use": STYLES["tagged JSON"]}


def stand_in(real):
    """With a list that grows whenever it needs the real one."""
    needs = []
    return PlainTokenizer(*describe(real), lambda: needs.append(True) or real), needs


def outcome(conversation, messages, **options):
    try:
        chat = conversation.read(messages, **options)
    except InvalidArgument as error:
        return str(error)
    return chat.ids, chat.reply.state, chat.reply.protocol.form, chat.reply.protocol.end_ids(frozenset())


def assert_chats_alike(real):
    plain, needs = stand_in(real)
    ours, theirs = Conversation(plain), Conversation(real)
    for messages in (ASK, HISTORY):
        for options in ({"tools": None}, {"tools": TOOLS}, {"tools": None, "speaker": "é", "eos_token": "."}):
            assert outcome(ours, messages, **options) == outcome(theirs, messages, **options)
    assert not needs


@pytest.mark.sweep("tagged JSON|every feature|several")
@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_need_no_real_tokenizer(name):
    assert_chats_alike(tokenizer_with(TEMPLATES[name]))


@pytest.mark.slow
def test_a_published_tokenizer():
    assert_chats_alike(AutoTokenizer.from_pretrained(SMOLLM))


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([*ASK, {"role": "assistant", "content": "It is "}], {}),
        (ASK, {"documents": [{"text": "a"}]}),
        (ASK, {"template": tokenizers.TEMPLATE}),
        (ASK, {"speaker": ("a", b"b")}),
    ],
)
def test_unusual_chats_go_to_the_real_one(messages, options):
    plain, needs = stand_in(real := tokenizer_with(EVERY_FEATURE))
    ours, theirs = (outcome(Conversation(each), messages, tools=None, **options) for each in (plain, real))
    assert ours == theirs
    assert needs


def test_a_template_that_renders_otherwise_goes_to_the_real_one(monkeypatch):
    monkeypatch.setattr(jinja, "_to_json", lambda *_, **__: "{}")
    jinja.compiled.cache_clear()
    try:
        plain, needs = stand_in(real := tokenizer_with(STYLES["tagged JSON"]))
        assert outcome(Conversation(plain), HISTORY) == outcome(Conversation(real), HISTORY)
        assert needs
    finally:
        jinja.compiled.cache_clear()


@pytest.mark.parametrize("make", [tokenizers.byte_level, tokenizers.byte_fallback])
@pytest.mark.parametrize("splits", [False, True])
def test_settings_of_the_real_one_apply(make, splits):
    real = make()
    real.add_tokens([AddedToken("<x>", lstrip=True, rstrip=True, special=True), "b a"])
    real.split_special_tokens = splits
    real.backend_tokenizer.enable_truncation(3)
    real.backend_tokenizer.enable_padding(length=99)
    plain, text = stand_in(real)[0], "a <x> b a</s> , é"
    assert (ids := plain.encode(text)) == real.encode(text)
    assert plain.decode(ids, True, False) == real.decode(ids, True, clean_up_tokenization_spaces=False)


def test_a_tokenizer_with_behaviour_in_python_gets_no_stand_in():
    class Own(PreTrainedTokenizerFast):
        pass

    patched = tokenizers.byte_level()
    patched._decode = lambda *_, **__: ""
    for real in (Own(tokenizer_object=patched.backend_tokenizer), patched, ByT5Tokenizer()):
        assert describe(real) is None


def test_a_vocabulary_that_its_json_cannot_hold_gets_no_stand_in():
    for ids, fits in [((0, 1, 2), True), ((0, 1, 1), False)]:
        model = WordLevel(dict(zip(["[UNK]", "colour", "color"], ids, strict=True)), "[UNK]")
        real = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"[UNK]": 0}, "[UNK]")))
        real.backend_tokenizer.model = model
        assert (describe(real) is not None) == fits
