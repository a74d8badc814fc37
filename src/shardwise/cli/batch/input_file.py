"""The lines of an input file, and their ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardwise.cli.json_lines import JsonLine, read_json_lines

EXAMPLE = '{"id": 1, "prompt": "Hello"}'


@dataclass(frozen=True)
class Line(JsonLine):
    """One with a fault has no id, so that an id in the output always belongs to the line that first has it."""

    @property
    def is_plain(self) -> bool:
        """Whether it holds a request in shardwise's own form."""
        return self._has("prompt") or self._has("messages")

    @property
    def is_openai(self) -> bool:
        return not self.is_plain and self._has("body") and (self._has("url") or self._has("custom_id"))

    @property
    def id_field(self) -> str:
        return "custom_id" if self.is_openai else "id"

    @property
    def has_id(self) -> bool:
        return self._has(self.id_field)

    @property
    def id(self) -> str | int | None:
        if self.fault:
            return None
        given = self.content[self.id_field] if self.has_id else f"line-{self.number}"
        # pandas writes 2.0 in a column of integers that has gaps.
        return int(given) if isinstance(given, float) and given.is_integer() else given

    def _has(self, name: str) -> bool:
        return isinstance(self.content, dict) and self.content.get(name) is not None


def read_lines(path: Path) -> Iterator[Line]:
    for each in read_json_lines(path, EXAMPLE):
        line = Line(each.number, each.content, each.fault)
        if not line.fault and type(line.id) not in (str, int):
            line = Line(line.number, line.content, f"needs a string or an integer as its {line.id_field}.")
        yield line
