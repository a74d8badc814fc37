"""Turning tokens into text as they arrive, without splitting a character or showing part of a stop string."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, islice

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT = 4  # tokens: a character has no more bytes


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, since a token's text can depend on what precedes it.

    `special` gives the text of the tokens that `decode` skips. They are no context, and so take no time.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], special: Mapping[int, str]) -> None:
        self._decode, self._special = decode, special
        recent = list(islice((token for token in reversed(prompt) if token not in special), 3 * _CONTEXT))[::-1]
        # A window that began within a character would garble all the bytes after it.
        starts = (start for start in range(min(_CONTEXT, len(recent) - _CONTEXT)) if self._begins(recent[start:]))
        self._window = recent[next(starts, 0) :]
        self._fresh = len(self._window)  # where the tokens since the last whole character start
        text = self._read()
        self._shown = len(text.rstrip(_UNFINISHED))  # how much of the window's text is not new
        self._open_prompt = text if self._shown < len(text) else ""  # the output may finish its last character

    def _begins(self, tokens: list[int]) -> bool:
        return any(_UNFINISHED not in self._decode(tokens[:count]) for count in range(1, _CONTEXT + 1))

    def add(self, tokens: Sequence[int], last: bool) -> str:
        plain = [token for token in tokens if token not in self._special]
        # One stray byte can garble the bytes before it, so then go token by token, as a stream does.
        is_clean = len(plain) < 2 or _UNFINISHED not in self._decode(self._window + plain)[self._shown :]
        texts: list[str] = []
        for is_special, run in groupby(tokens, self._special.__contains__):
            if is_special:
                texts += map(self._special.__getitem__, run)
            else:
                texts += [self._add(list(run), False)] if is_clean else (self._add([each], False) for each in run)
        return "".join(texts) + (self._add([], True) if last else "")

    def _add(self, tokens: list[int], last: bool) -> str:
        self._window += tokens
        text = self._read()
        settled = text if last else text[: len(text) - _unfinished(text)]
        if self._open_prompt and settled.startswith(self._open_prompt):  # it was never finished
            self._shown = len(self._open_prompt)
        is_prompts = len(settled) < len(self._open_prompt) and self._open_prompt.startswith(settled)
        new = "" if is_prompts else settled[self._shown :]
        if new:
            self._shown, self._open_prompt = len(settled), ""
        if new and settled == text and not last:
            self._slide()
        if len(self._window) > 6 * _CONTEXT and (len(tokens) == 1 or settled != text):
            self._cut(len(text) - self._shown)
        return new

    def _cut(self, held: int) -> None:
        """For text that never ends on a whole character, or tokens that have none."""
        self._window, self._open_prompt = self._window[-_CONTEXT:], ""
        text = self._read()
        self._shown, self._fresh = len(text) - min(max(held, 0), _unfinished(text)), len(self._window)

    def _read(self) -> str:
        """Byte-fallback tokenizers garble a whole run of bytes if it ends within a character. This undoes that."""
        text = self._decode(self._window)
        for cut in (1, 2, 3) if text.endswith(_UNFINISHED) else ():
            before = self._decode(self._window[:-cut])
            if not before.endswith(_UNFINISHED):
                return text if text.startswith(before) else before + self._decode(self._window[-cut:])
        return text

    def _slide(self) -> None:
        """Keeps only the newest tokens as context, so that each call takes the same time."""
        recent = self._window[self._fresh :]
        text = self._decode(recent)
        if text and _UNFINISHED not in text:
            self._window, self._shown = recent, len(text)
        self._fresh = len(self._window)


def _unfinished(text: str) -> int:
    """How many of its last characters a further byte could still change."""
    end = text[1 - _CONTEXT :]
    return len(end) - len(end.rstrip(_UNFINISHED))


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, text: str, last: bool, active: bool = True) -> str:
        """The text that is certain not to be part of a stop string. While not `active`, none ends it."""
        searched, text = len(self._held), self._held + text
        matches = [(text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stops if active]
        if ends := [(start + len(stop), start) for start, stop in matches if start >= 0]:
            end, start = min(ends)
            self.found = text[start:end]
            return text[:start]
        starts = range(max(0, len(text) - max(map(len, self._stops))), len(text)) if self._stops and not last else ()
        certain = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[certain:]
        return text[:certain]
