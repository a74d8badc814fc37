"""Reading a file with one JSON object on each line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class JsonLine:
    number: int
    content: Any  # the object, or the text if it is none
    fault: str | None = None  # continues the words "Line 3"


def read_json_lines(path: Path, example: str) -> Iterator[JsonLine]:
    """Those that are not blank. A fault shows `example` as a good line."""
    # Bytes that are not UTF-8 spoil only their own line.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            if text := text.removeprefix("\ufeff").strip():  # joined files have a mark in the middle
                yield _parsed(number, text, example)


def _parsed(number: int, text: str, example: str) -> JsonLine:
    try:
        content = json.loads(text.encode().decode())
    except UnicodeError:
        return JsonLine(number, text, "is not UTF-8 text. Save the file as UTF-8.")
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        return JsonLine(number, text, f"is not JSON ({reason}). Each line is one object, such as {example}.")
    if not isinstance(content, dict):
        return JsonLine(number, text, f"is not an object such as {example}.")
    return JsonLine(number, content)
