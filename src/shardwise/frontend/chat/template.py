"""Finding a chat template, and rendering with it."""

import json
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwise.errors import InvalidArgument, explained

# Templates written for llama.cpp change lists in place and serialize generators, which transformers' Jinja refuses.
_SET = r"\{%(-?)\s*set\s+"
_REWRITES = [
    (_SET + r"_\s*=\s*(\w+\.\w+)\.append\(([^%]*)\)\s*(-?)%\}", r"{%\1 set \2 = \2 + [\3] \4%}"),
    (_SET + r"(\w+)\s*=\s*(\w+\.\w+)\.pop\(0\)\s*(-?)%\}", r"{%\1 set \2 = \3[0] %}{% set \3 = \3[1:] \4%}"),
    (r"(\|\s*map\([^()]*\))(\s*\|\s*tojson)", r"\1 | list\2"),
]


def read_template(given: object) -> str:
    """A template as it is, or the one in a file: Jinja, or JSON with a chat_template."""
    if isinstance(given, str) and _is_jinja(given):
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
        raise InvalidArgument(
            f"The chat template {reprlib.repr(given)} is no file, and as a template it would leave out the messages. "
            "Give the path of a Jinja file, or the template itself."
        )
    with explained(f"The chat template cannot be read from {path}", InvalidArgument):
        source = Path(path).read_text(encoding="utf-8-sig")
        source = json.loads(source)["chat_template"] if Path(path).suffix == ".json" else source
    if not isinstance(source, str) or not _is_jinja(source):
        raise InvalidArgument(f"{path} holds no Jinja template, so it would leave out the messages.")
    return source


def find_template(tokenizer: Any, given: object, has_tools: bool) -> str:
    """`given` may also name one of a tokenizer's several templates."""
    own = tokenizer.chat_template
    if given is None and not own:
        raise InvalidArgument(
            "The model has no chat template. Use generate, or give one as chat_template (--chat-template)."
        )
    if given is not None and not (isinstance(own, Mapping) and isinstance(given, str) and given in own):
        return read_template(given)
    with explained("The chat template cannot be chosen", InvalidArgument):
        return str(tokenizer.get_chat_template(given, [] if has_tools else None))


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class Template:
    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any]) -> None:
        for old, new in _REWRITES:
            source = re.sub(old, new, source)
        self.tokenizer, self.source, self.variables = tokenizer, source, variables

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        options = {**self.variables, **options}
        return str(self.tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options))
