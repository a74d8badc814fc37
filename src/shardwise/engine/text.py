"""Turning tokens into text as they arrive, without splitting a character or showing part of a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    """Decodes new tokens behind earlier ones, since a token's text can depend on what precedes it."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._fresh = len(prompt)  # where the tokens since the last whole character start
        text = decode(self._window)
        self._shown = len(text)  # how much of the window's text is not new
        if text.endswith(_UNFINISHED):
            # The output may finish the prompt's last character. Until then, some tokenizers also
            # garble the characters before it, so look at the prompt without its last bytes too.
            shorter = (decode(self._window[:-cut]) for cut in (1, 2, 3))
            self._shown = max(len(each.rstrip(_UNFINISHED)) for each in (text, *shorter))
            self._open_prompt = text
        else:
            self._open_prompt = ""

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._window += tokens
        text = self._decode(self._window)
        settled = text if last else text.rstrip(_UNFINISHED)
        if self._open_prompt and settled.startswith(self._open_prompt):  # it was never finished
            self._shown = len(self._open_prompt)
        new = settled[self._shown :]
        if new:
            self._shown, self._open_prompt = len(settled), ""
        if new and settled == text and not last:
            self._slide()
        return new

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
