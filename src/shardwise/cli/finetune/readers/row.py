"""What every reader yields."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    place: str  # such as "Line 3 of data.jsonl"
    content: Any  # the columns' values, by name
    fault: str | None = None  # continues the word "It"
    is_untyped: bool = False  # as in CSV, where every value is a string


NOT_UTF8 = 'is not UTF-8 text. It may be Windows-1252. Save the file as UTF-8 (in Excel, as "CSV UTF-8").'


def has_stray_bytes(text: str) -> bool:
    """Files are decoded with surrogateescape, so that such bytes spoil only their own row."""
    try:
        text.encode()
    except UnicodeError:
        return True
    return False
