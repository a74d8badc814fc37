"""From texts and pairs to token ids, cut where sentence-transformers would cut them."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Any, NamedTuple

from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.inputs.prompts import PromptReader
from shardwise.frontend.pooling.templates import MessageTemplate

Texts = tuple[str, ...]  # one text, or a query and a document
_CHUNK_CHARACTERS = 1 << 18  # tokenized together, on all cores


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int] | None = None  # which text of a pair each belongs to, if the model asks
    truncated: bool = False


@dataclass(frozen=True)
class Reading:
    """How one call's inputs are read."""

    limit: int
    prompt: str = ""
    side: str | None = None
    template: MessageTemplate | None = None
    document_limit: int | None = None


class InputReader:
    """The tokenizer's own truncation is a setting that all threads would share, so it is never used."""

    def __init__(self, tokenizer: Any, vocabulary: int, context: int) -> None:
        self._tokenizer, self._ids = tokenizer, PromptReader(tokenizer, vocabulary, context)
        self._cuts_start = tokenizer is not None and tokenizer.truncation_side == "left"

    def read_ids(self, given: Any, name: str, limit: int) -> Tokens:
        """They run as they are, with no prompt or special tokens added."""
        if not isinstance(given, Sequence) or isinstance(given, bytes):
            raise InvalidArgument(f"{name} must be a string or a list of ids, not {reprlib.repr(given)}.")
        specials = self._tokenizer.all_special_ids if self._tokenizer else ()
        ending = [each for each in given[limit:][-1:] if each in specials]  # such as [SEP], which survives a cut
        ids = self._ids.read([*given[: limit - len(ending)], *ending], name, new_tokens=0)
        own = self._tokenizer.encode("a") if self._tokenizer else [None]
        place, end = (0, "begin") if own[0] in specials else (-1, "end")
        if own[place] in specials and ids[place] != own[place]:  # they are another tokenizer's
            raise InvalidArgument(
                f"{name} has ids that don't {end} with {own[place]}, as this model's do. Send text instead: "
                "in LangChain, set check_embedding_ctx_length=False."
            )
        return Tokens(ids, truncated=len(given) > limit)

    def read_texts(self, inputs: Sequence[Texts], reading: Reading) -> Iterator[Tokens]:
        """The inputs are all single texts, or all pairs."""
        self._ids.require_tokenizer("An input in text")
        chunk, size = list[Texts](), 0
        for index, texts in enumerate(inputs):
            chunk.append(texts)
            size += len(reading.prompt) + sum(map(len, texts))
            if size > _CHUNK_CHARACTERS or index == len(inputs) - 1:
                yield from (self._through_template if reading.template else self._plain)(chunk, reading)
                chunk, size = [], 0

    def count_prompt(self, prompt: str) -> int:
        """Its tokens at the start of an input, with any special ones before them."""
        ids = self._encode([prompt])["input_ids"][0]
        return len(ids) - int(ids[-1] in self._tokenizer.all_special_ids)

    def _plain(self, inputs: list[Texts], reading: Reading) -> Iterator[Tokens]:
        firsts = {each[0]: "" for each in inputs}
        firsts = {each: self._clipped(reading.prompt + each, reading.limit, self._cuts_start) for each in firsts}
        columns = [[firsts[each[0]] for each in inputs]]
        if are_pairs := len(inputs[0]) == 2:
            columns.append([self._clipped(each[1], reading.limit, self._cuts_start) for each in inputs])
            lengths = dict(zip(firsts, map(len, self._bare_ids(list(firsts.values()))), strict=True))
        encoded = self._encode(*columns, return_special_tokens_mask=True)
        for row, (ids, added) in enumerate(zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)):
            types = encoded["token_type_ids"][row] if "token_type_ids" in encoded else None
            own = len(ids) - sum(added)
            sizes = [first := lengths[inputs[row][0]], own - first] if are_pairs else [own]
            kept = _kept_sizes(sizes, reading.limit - sum(added), reading.document_limit)
            if kept == sizes:
                yield Tokens(ids, types)
                continue
            if not all(count > 0 for count, size in zip(kept, sizes, strict=True) if size):
                raise InvalidArgument(f"A limit of {reading.limit} tokens leaves no room beside the special tokens.")
            step = -1 if self._cuts_start else 1
            flags = (([True] * n + [False] * (size - n))[::step] for n, size in zip(kept, sizes, strict=True))
            of_texts = (flag for each in flags for flag in each)
            stays = [is_added or next(of_texts) for is_added in added]
            yield Tokens(list(compress(ids, stays)), types and list(compress(types, stays)), True)

    def _through_template(self, inputs: list[Texts], reading: Reading) -> Iterator[Tokens]:
        """The last text loses its end. What the template writes after it stays, since the result is read there."""
        template, limit = reading.template or MessageTemplate(), reading.limit

        def ids_of(rows: Sequence[Texts]) -> list[list[int]]:
            return self._bare_ids([template.render(self._tokenizer, row, reading.prompt, reading.side) for row in rows])

        prepared = [tuple(self._clipped(each, limit) for each in texts) for texts in inputs]
        if reading.document_limit:
            prepared = [(*each[:-1], self._shortened(each[-1], reading.document_limit)) for each in prepared]
        frames: dict[Texts, list[list[int]]] = {}
        for given, texts, ids in zip(inputs, prepared, ids_of(prepared), strict=True):
            if len(ids) <= limit:
                yield Tokens(ids, truncated=texts != given)
                continue
            if (before := texts[:-1]) not in frames:
                frames[before] = ids_of([(*before, "0"), (*before, "1 2 3 4")])
            short, longer = frames[before]
            if len(short) > limit:
                raise InvalidArgument(f"The model's template, with any query, takes up all {limit} tokens. Shorten it.")
            ending = len(list(takewhile(lambda both: both[0] == both[1], zip(short[::-1], longer[::-1], strict=False))))
            yield Tokens(ids[: limit - ending] + short[len(short) - ending :], truncated=True)

    def _shortened(self, text: str, tokens: int) -> str:
        [ids] = self._bare_ids([text])
        return text if len(ids) <= tokens else str(self._tokenizer.decode(ids[:tokens]))

    def _clipped(self, text: str, limit: int, cuts_start: bool = False) -> str:
        """A part that is still well over the limit, so that a huge text is not tokenized whole."""
        size = 16 * limit + 1024
        while size < len(text):
            part = text[-size:] if cuts_start else text[:size]
            if len(self._bare_ids([part])[0]) > limit + 128:
                return part
            size *= 4
        return text

    def _bare_ids(self, texts: list[str]) -> list[list[int]]:
        return list(self._encode(texts, add_special_tokens=False)["input_ids"])

    def _encode(self, *columns: list[str], **options: bool) -> Any:
        with explained("An input is not text that the tokenizer can read", InvalidArgument):
            return self._tokenizer(*columns, return_attention_mask=False, verbose=False, **options)


def _kept_sizes(sizes: list[int], room: int, document_limit: int | None) -> list[int]:
    """Of a pair the longer text is cut first, down to half of the room."""
    if len(sizes) == 1:
        return [min(sizes[0], room, document_limit or room)]
    first, second = sizes[0], min(sizes[1], document_limit or sizes[1])
    if first + second <= room:
        return [first, second]
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]
