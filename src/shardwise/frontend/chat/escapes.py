"""Keeping a message's text from being read as the special tokens that its template writes.

A mark within a token hides it from the tokenizer, which then drops the mark as it normalizes the text.
"""

import copy
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from shardwise.errors import InvalidArgument

MARK = "\N{VARIATION SELECTOR-256}"  # no script uses it, and repr leaves it as it is


class Escaper:
    """An assistant's content may have `of_replies`, such as reasoning tags. A system message may have any token."""

    def __init__(self, tokens: Collection[str], of_replies: Collection[str], can_mark: bool) -> None:
        self._can_mark = can_mark
        self._all, self._in_reply = sorted(tokens), sorted({*tokens} - {*of_replies})
        self._any = re.compile("|".join(map(re.escape, tokens)))

    def __call__(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] in ("system", "developer"):
            return message
        in_content = self._in_reply if message["role"] == "assistant" else self._all
        return {key: self._marked(each, in_content if key == "content" else self._all) for key, each in message.items()}

    def _marked(self, value: Any, tokens: list[str]) -> Any:
        if isinstance(value, Mapping):
            return {self._marked(key, tokens): self._marked(each, tokens) for key, each in value.items()}
        if isinstance(value, list):
            return [self._marked(each, tokens) for each in value]
        for token in tokens if isinstance(value, str) and self._any.search(value) else ():
            if not self._can_mark and token in value:
                raise InvalidArgument(
                    f"A message spells out {token}, which would end or begin a turn, and only a fast tokenizer can "
                    "read it as text. Remove it, or pass the whole prompt to generate."
                )
            value = value.replace(token, token[0] + MARK + token[1:])
        return value


def with_marks_restored(prompt: str, messages: object) -> str:
    """Some templates write JSON in ASCII."""
    in_ascii = json.dumps(MARK)[1:-1]
    return prompt.replace(in_ascii, MARK) if in_ascii in prompt and MARK in str(messages) else prompt


def can_unescape(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "backend_tokenizer")


def unescaping(tokenizer: Any) -> Any:
    """A copy that spells an escaped token in ordinary ones."""
    from tokenizers import AddedToken, normalizers

    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *own])
    # Otherwise these would be looked for after the mark has gone.
    late = [each for each in backend.get_added_tokens_decoder().values() if each.special and each.normalized]
    backend.add_special_tokens(
        [AddedToken(each.content, lstrip=each.lstrip, rstrip=each.rstrip, normalized=False) for each in late]
    )
    return tokenizer
