"""Describing a transformers tokenizer for its stand-in, and checking that the two agree."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwise.frontend.chat.reader import ChatOptions, ChatReader
from shardwise.frontend.reopening.jinja import compiled, features_of
from shardwise.frontend.reopening.tokenizer import ATTRIBUTES, PlainTokenizer, TokenizerFacts

_HARMLESS = {"__init__", "convert_to_native_format", "save_vocabulary"}  # to override: they only load and save
_TEXTS = (
    "Hello, world!",
    "  two\t spaces ,\n\nit 's 12345.6\r\n",
    "Ünï e\u0301 ﬁ 日本語 🦜\u200d\x00 ",
    " ",
    "a" * 600,
)


def describe(real: Any) -> tuple[TokenizerFacts, bytes] | None:
    """With the JSON of its backend. None if it has behaviour in Python, which a stand-in would lack."""
    if _has_own_behaviour(real):
        return None
    own_templates = {}
    for has_tools in (False, True):
        with contextlib.suppress(ValueError):
            own_templates[has_tools] = real.get_chat_template(None, [] if has_tools else None)
    keywords = inspect.signature(real.apply_chat_template).parameters
    message = {"role": "user", "content": "", "name": None}
    kept = real.apply_chat_template([message], chat_template="{{ 'name' in messages[0] }}", tokenize=False)
    facts = TokenizerFacts(
        {name: getattr(real, name, None) for name in ATTRIBUTES},
        len(real),
        np.fromiter((vocabulary := real.get_vocab()).values(), np.int32),
        own_templates,
        frozenset([*keywords, "messages", "conversations"]),
        drops_none=kept == "False",
    )
    backend_json = real.backend_tokenizer.to_str().encode()
    plain = PlainTokenizer(facts, backend_json, lambda: real)
    # The JSON has one token for each id, and a vocabulary may have more.
    if plain.backend_tokenizer.get_vocab() != vocabulary or _samples(plain, facts) != _samples(real, facts):
        return None
    return replace(facts, checked_templates=_checked_templates(real, plain, facts)), backend_json


def _has_own_behaviour(real: Any) -> bool:
    from transformers import TokenizersBackend as base

    if not isinstance(real, base):
        return True
    subclasses = [each for each in type(real).__mro__ if each not in base.__mro__]
    return any(not each.__module__.startswith("transformers.") for each in subclasses) or any(
        name not in _HARMLESS and inspect.isroutine(getattr(base, name, None))
        for each in (real, *subclasses)
        for name in vars(each)
    )


def _samples(tokenizer: Any, facts: TokenizerFacts) -> list[Any]:
    added = [each.content for each in tokenizer.added_tokens_decoder.values()]
    texts = [*_TEXTS, "".join(added), " a ".join(added)]
    encoded = [
        tokenizer.encode(text, add_special_tokens=adds, verbose=False) for text in texts for adds in (True, False)
    ]
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return [
        encoded,
        [decode(ids, skip_special_tokens=skips) for ids in encoded for skips in (True, False)],
        decode(facts.token_ids.tolist(), skip_special_tokens=True),
        [tokenizer.convert_tokens_to_ids(each) for each in (*added, "no such token")],
        {token: each.__getstate__() for token, each in tokenizer.added_tokens_decoder.items()},
    ]


def _checked_templates(real: Any, plain: PlainTokenizer, facts: TokenizerFacts) -> frozenset[str]:
    """Those of its own that render alike in all the chats from which a protocol is detected."""
    comparer = _Comparer(real, plain)
    with contextlib.suppress(Exception):  # a template that cannot be used, or a transformers that is made otherwise
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if features_of(_compile_jinja_template("")) == features_of(compiled("")):
            for source in set(facts.own_templates.values()):
                _ = ChatReader(comparer, None).protocol(ChatOptions(source)).escape
            return frozenset(source for source, agrees in comparer.agreed.items() if agrees)
    return frozenset()


class _Comparer:
    """The real tokenizer, which also renders each chat with the plain one."""

    def __init__(self, real: Any, plain: PlainTokenizer) -> None:
        self._real, self._plain = real, plain
        self.agreed: dict[str, bool] = {}  # by template

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def apply_chat_template(self, messages: Any, chat_template: str, **options: Any) -> Any:
        theirs = partial(self._real.apply_chat_template, messages, chat_template=chat_template, **options)
        if self._plain.can_render(messages, options):
            agrees = _outcome(partial(self._plain.render, messages, chat_template, options)) == _outcome(theirs)
            self.agreed[chat_template] = agrees and self.agreed.get(chat_template, True)
        return theirs()


def _outcome(render: Callable[[], str]) -> str | tuple[type, str]:
    try:
        return render()
    except Exception as error:  # a template may raise anything
        return type(error), str(error)
