"""Reading a file with one JSON object on each line."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import file_errors


@dataclass(frozen=True)
class JsonLine:
    number: int
    content: Any  # the object, or the text if it is none
    fault: str | None = None  # continues the words "Line 3"


class _RepeatedKey(Exception):
    pass


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    whole = dict(pairs)
    if len(whole) < len(pairs) and (lost := [key for key, value in pairs if whole[key] != value]):
        raise _RepeatedKey(json.dumps(lost[0]))
    return whole


_DECODER = json.JSONDecoder(object_pairs_hook=_object_of)


def read_json_lines(path: Path, example: str) -> Iterator[JsonLine]:
    """Those that are not blank. A fault shows `example` as a good line."""
    # Bytes that are not UTF-8 spoil only their own line.
    with file_errors(f"{path} cannot be read"), path.open(encoding="utf-8", errors="surrogateescape") as file:
        yield from parse_json_lines(file, example)


def parse_json_lines(lines: Iterable[str], example: str) -> Iterator[JsonLine]:
    for number, text in enumerate(lines, 1):
        if text := text.removeprefix("\ufeff").strip():  # joined files have a mark in the middle
            yield parse_json_line(number, text, example)


def parse_json_line(number: int, text: str, example: str) -> JsonLine:
    try:
        content = _DECODER.decode(text.encode().decode())
    except _RepeatedKey as key:
        return JsonLine(number, text, f"has the field {key} twice, so one would be lost. Remove one.")
    except UnicodeError:
        return JsonLine(number, text, "is not UTF-8 text. Save the file as UTF-8.")
    except (ValueError, RecursionError) as error:
        is_open = text in ("[", "{", "[{")
        reason = "its array or object goes on past the line" if is_open else getattr(error, "msg", error)
        return JsonLine(number, text, f"is not JSON ({reason}). Each line is one object, such as {example}.")
    if not isinstance(content, dict):
        return JsonLine(number, text, f"is not an object such as {example}.")
    # pandas marks an empty cell with NaN, which Python's json writes as it is.
    gaps = (key for key, value in content.items() if isinstance(value, float) and math.isnan(value))
    return JsonLine(number, content | dict.fromkeys(gaps))
