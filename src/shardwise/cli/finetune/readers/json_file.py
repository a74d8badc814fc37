"""JSON Lines, and JSON whose objects do not each have a line: an array, or indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from shardwise.cli.finetune.readers.row import Row
from shardwise.cli.json_lines import parse_json_line, parse_json_lines
from shardwise.errors import InvalidArgument

EXAMPLE = '{"text": "Hello"}'
_WRAPPER = re.compile(r'\{\s*"(data|train|examples|rows|records|items)"\s*:\s*(?=\[\s*\{)')
_SPACE = re.compile(r"[\s\ufeff]*")
_PIECE = 1 << 18  # characters
_LONGEST_WORD = 16  # an error so near the end of a piece may only be a word such as "false", cut in two


def spans_lines(start: str) -> bool:
    is_wrapped = _WRAPPER.match(start) and not re.match(r".*\}\s*[\r\n]\{", start)
    return bool(is_wrapped or re.match(r"\[|\{[ \t]*[\r\n]", start))


def read_lines(lines: Iterable[str], name: str) -> Iterator[Row]:
    for line in parse_json_lines(lines, EXAMPLE):
        yield Row(f"Line {line.number} of {name}", line.content, line.fault)


def read_values(head: str, rest: TextIO, name: str) -> Iterator[Row]:
    for number, (line, text) in enumerate(_Scanner(head, rest, name).items(), 1):
        item = parse_json_line(line, f'{{"text": {text}}}' if text.startswith('"') else text, EXAMPLE)
        yield Row(f"Item {number} (line {line}) of {name}", item.content, item.fault)


class _Scanner:
    """Finds where each item ends, with only a piece of the file in memory."""

    def __init__(self, head: str, rest: TextIO, name: str) -> None:
        self._text, self._rest, self._name = head, rest, name
        self._position, self._line = 0, 1

    def items(self) -> Iterator[tuple[int, str]]:
        """Each one's line and text."""
        self._peek()
        if wrapper := _WRAPPER.match(self._text, self._position):
            self._advance(wrapper.end())
        if not self._skip("["):
            while self._peek():
                yield self._value()
            return
        while not self._skip("]"):
            yield self._value()
            if not self._skip(",") and self._peek() != "]":
                raise self._fault("Expecting ',' or ']'" if self._peek() else "The file ends inside the array")
        if (wrapper and not self._skip("}")) or self._peek():
            raise self._fault("Something follows the array, and would not be read")

    def _value(self) -> tuple[int, str]:
        self._peek()
        for doublings in itertools.count():
            try:
                _, end = json.JSONDecoder().raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                line = self._line + self._text.count("\n", self._position, error.pos)
                if not (may_be_cut and self._read(_PIECE << doublings)):
                    self._line = line
                    raise self._fault(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        found = self._line, self._text[self._position : end]
        self._advance(end)
        return found

    def _peek(self) -> str:
        """The next character that is not white space. Empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read(_PIECE):
                return self._text[self._position : self._position + 1]

    def _skip(self, character: str) -> bool:
        is_next = self._peek() == character
        self._position += is_next
        return is_next

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._position, end)
        self._position = end

    def _read(self, size: int) -> bool:
        piece = self._rest.read(size)
        self._text, self._position = self._text[self._position :] + piece, 0
        return bool(piece)

    def _fault(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"Line {self._line} of {self._name} is not JSON ({reason}).")
