"""Turning tokens into text as they arrive, without splitting a character or showing part of a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    """Decodes new tokens behind earlier ones, since a token's text can depend on what precedes it."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._fresh = len(prompt)  # where the tokens since the last whole character start
        text = self._read()
        self._shown = len(text.rstrip(_UNFINISHED))  # how much of the window's text is not new
        self._open_prompt = text if self._shown < len(text) else ""  # the output may finish its last character

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._window += tokens
        text = self._read()
        if len(tokens) > 1 and _UNFINISHED in text[self._shown :]:
            # One stray byte can garble the bytes before it, so go token by token, as a stream does.
            del self._window[-len(tokens) :]
            return "".join([*(self.add([token], False) for token in tokens), self.add([], last)])
        settled = text if last else text.rstrip(_UNFINISHED)
        if self._open_prompt and settled.startswith(self._open_prompt):  # it was never finished
            self._shown = len(self._open_prompt)
        new = settled[self._shown :]
        if new:
            self._shown, self._open_prompt = len(settled), ""
        if new and settled == text and not last:
            self._slide()
        return new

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


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str, last: bool, active: bool = True) -> str:
        """The text that is certain not to be part of a stop string. While not `active`, none ends it."""
        searched, text = len(self._held), self._held + text
        matches = [(text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stops if active]
        if ends := [(start + len(stop), start) for start, stop in matches if start >= 0]:
            self.found = True
            return text[: min(ends)[1]]
        starts = range(len(text)) if self._stops and not last else ()
        certain = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[certain:]
        return text[:certain]
