"""Values as models write them: JSON, Python's literals, or JSON with bare keys and a marker for quotes."""

import ast
import contextlib
import json
import math
import re
import warnings
from typing import Any

from shardwise.frontend.chat.markers import END, Incomplete, after_space, match

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_BARE = re.compile(r"[\w.+$@-]+")
_QUOTED = {each: re.compile(rf"{each}(?:[^{each}\\]++|\\.?)*+{each}?", re.DOTALL) for each in "\"'"}
_DEEPEST = 100


def read_literal(text: str, start: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """The value, and where it ends. Raises ValueError if there is none, and Incomplete if the text ends in it."""
    start = after_space(text, start)
    if depth > _DEEPEST:
        raise ValueError("too deep")
    if (string := _read_string(text, start, quote)) is not None:
        return string
    if text[start] in "[{":
        return _read_container(text, start, quote, depth)
    if not (word := match(_BARE, text, start)):
        raise ValueError("no value")
    value = _CONSTANTS[word[0].lower()] if word[0].lower() in _CONSTANTS else json.loads(word[0])
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("no finite number")
    return value, word.end()


def whole_literal(text: str) -> Any:
    """Raises ValueError unless all of the text is one value."""
    with contextlib.suppress(Incomplete):
        value, end = read_literal(text + END, 0)
        if not text[end:].strip():
            return value
    raise ValueError("not one value")


def _read_container(text: str, start: int, quote: str, depth: int) -> tuple[Any, int]:
    is_object, items = text[start] == "{", list[Any]()
    closing, place = "}" if is_object else "]", after_space(text, start + 1)
    while text[place] != closing:
        if is_object:
            key, place = _read_key(text, place, quote)
        value, place = read_literal(text, place, quote, depth + 1)
        items.append((key, value) if is_object else value)
        place = after_space(text, place)
        if text[place] == ",":
            place = after_space(text, place + 1)
        elif text[place] != closing:
            raise ValueError("no comma")
    return dict(items) if is_object else items, place + 1


def _read_key(text: str, start: int, quote: str) -> tuple[str, int]:
    if (found := _read_string(text, start, quote)) is None and (word := match(_BARE, text, start)):
        found = word[0], word.end()
    if found is None or text[colon := after_space(text, found[1])] != ":":
        raise ValueError("no key")
    return found[0], colon + 1


def _read_string(text: str, start: int, quote: str) -> tuple[str, int] | None:
    if quote and quote.startswith(text[start : start + len(quote)]):
        if (end := text.find(quote, start + len(quote))) < 0:
            raise Incomplete
        return text[start + len(quote) : end], end + len(quote)
    if text[start] not in _QUOTED or not (found := match(_QUOTED[text[start]], text, start)):
        return None
    return unescaped(found[0]), found.end()


def unescaped(quoted: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(quoted, strict=False))
    # Quotes that the model did not escape are part of the string. Python would take them for its end.
    inner = re.sub(r"""(\\.)|["'\n\r]""", lambda found: found[1] or rf"\x{ord(found[0]):02x}", quoted[1:-1])
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(f"'{inner}'"))
    return quoted[1:-1]
