"""The markers that delimit a reply's fields, and patterns that find them in text that is still arriving.

In "coded" text each special token is one character, a lone surrogate, which no tokenizer decodes to. So a marker
is seen before it is dropped, and text that merely spells a special token stays text.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

# Slots of a detected marker, for the parts of a call that vary.
NAME, KEY, ID, INDEX, WORD = SLOTS = "\ud800\ud801\ud802\ud803\ud804"
END = "\ud805"  # follows a finished reply
_CODES = range(0xD806, 0xE000)
SPECIAL = "[\ud806-\udfff]"
MARKER = re.compile(rf"{SPECIAL}|<[^<>\s\"={SLOTS}]{{1,60}}>|\[/?[A-Z][A-Z_ ]{{2,40}}\]")
_ATOM = re.compile(rf"{MARKER.pattern}|</|\w+|.", re.DOTALL)
NAME_PATTERN = r"[\w.:/@+$#-]{1,256}"
_LONGEST_RETRIED = 512
_SLOT_PATTERNS = {
    NAME: NAME_PATTERN,
    KEY: r"[^\s<>\"\ud800-\udfff][^\n<>\"\ud800-\udfff]{0,255}?",
    ID: r"[\w.:-]{0,256}",
    INDEX: r"\d{1,6}",
    WORD: r"\w{1,20}",
}


class SpecialTokens:
    """Their codes. There are about 2,000, so the tokens that `source` spells come first and the rest share the last."""

    def __init__(self, ids: Mapping[str, int], source: str) -> None:
        ordered = sorted(ids, key=lambda text: (text not in source, ids[text]))
        self._codes = {text: chr(_CODES[min(index, len(_CODES) - 1)]) for index, text in enumerate(ordered)}
        self._texts = {ord(code): text for text, code in reversed(self._codes.items())}
        self._pattern = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)")
        self.by_id = {ids[text]: code for text, code in self._codes.items()}
        self.ids = {code: token for token, code in reversed(self.by_id.items())}
        # For a reply that shows them: those that share a code could not be spelled from it.
        self.to_show = self.by_id | {ids[text]: text for text in ordered[len(_CODES) - 1 :]}

    def coded(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._codes[found[0]], text)

    def spelled(self, coded: str) -> str:
        return coded.translate(self._texts)


def visible(coded: str) -> str:
    return re.sub("[\ud800-\udfff]", "", coded)


def is_distinct(marker: str) -> bool:
    """Whether it tells a call from prose, as a bracket alone does not."""
    return bool(re.search(rf"\w|\S{{3}}|{SPECIAL}", marker))


def atoms(text: str) -> list[str]:
    """Markers, words and single characters."""
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    """Never part of an atom."""
    return "".join(_agreed([atoms(each) for each in texts]))


def common_end(*texts: str) -> str:
    return "".join(reversed(_agreed([atoms(each)[::-1] for each in texts])))


def _agreed(lists: Sequence[list[str]]) -> list[str]:
    return [each[0] for each in takewhile(lambda each: len(set(each)) == 1, zip(*lists, strict=False))]


def pieces(text: str) -> list[str]:
    """Cut before each marker."""
    starts = [found.start() for found in re.finditer(rf"{MARKER.pattern}|<(?=[\w/])", text)]
    cuts = sorted({0, *starts, len(text)})
    return [text[start:stop] for start, stop in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007


def pattern(marker: str, captured: str = "") -> str:
    """Matches the marker however it is spaced, or any start of it that ends the text.

    So a match that reaches the end of an unfinished text decides nothing yet. The last slot `captured` is group 1.
    """
    parts, place = [], marker.rfind(captured) if captured else -1
    for found in re.finditer(r"\s+|.", marker, re.DOTALL):
        each = found[0]
        if each.isspace():
            parts.append(r"\s{0,64}+")
            continue
        part = rf"{_SLOT_PATTERNS.get(each) or re.escape(each)}|\Z"
        parts.append(f"({part})" if found.start() == place else f"(?:{part})")
        if each >= END or each == ">":
            parts.append(r"\s{0,64}+" * bool(marker[found.end() :].strip()))
    return "".join(parts) + r"(?!\w)" * marker.rstrip()[-1:].isalnum()


def any_of(markers: Sequence[str]) -> re.Pattern[str]:
    kept = sorted({each.strip() for each in markers} - {""}, key=lambda each: (-len(each), each))
    return re.compile("|".join(map(pattern, kept)) or "(?!)")


def any_start_of(marker: str) -> str:
    """A pattern for as many of its leading pieces as are there."""
    nested = ""
    for piece in reversed([each.strip() for each in pieces(marker) if each.strip()]):
        nested = rf"(?:\s{{0,64}}+{pattern(piece)}{nested})?"
    return nested


class Incomplete(Exception):
    """Only more text can tell."""


class NoCall(Exception):
    """The text up to `end` is content. Were each opening in it tried too, the time would be quadratic."""

    def __init__(self, end: int) -> None:
        self.end = end


def give_up_if_long(start: int, end: int) -> None:
    """For text that was read as a call, and has turned out to be none."""
    if end - start > _LONGEST_RETRIED:
        raise NoCall(end)


def match(compiled: re.Pattern[str], text: str, start: int) -> re.Match[str] | None:
    found = compiled.match(text, start)
    if found and found.end() == len(text):
        raise Incomplete
    return found


_SPACE = re.compile(r"\s*")


def after_space(text: str, start: int) -> int:
    """The place of the next character that is no whitespace."""
    found = match(_SPACE, text, start)
    return found.end() if found else start
