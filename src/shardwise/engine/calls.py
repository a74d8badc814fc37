"""Requests in flight, as the calling thread sees them. Leaving a call, by any road, cancels what is left of it."""

import queue
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np

from shardwise.checkpoint.dtypes import Array
from shardwise.engine.client import Client, Letter, Mailbox
from shardwise.engine.completion import Assembler, Completion, join
from shardwise.engine.messages import Query, Request, Update
from shardwise.errors import Closed, ShardwiseError


def _opened(letter: Letter) -> Update | None:
    if isinstance(letter, ShardwiseError):
        raise letter
    if letter and letter.error:
        raise letter.error
    return letter


class Call:
    """Requests that were submitted together."""

    def __init__(self, client: Client, assemblers: Sequence[Assembler], owner: object, mailbox: Mailbox) -> None:
        self._client, self._mailbox, self._owner = client, mailbox, owner  # the model stays open while it streams
        self._unfinished = {assembler.request.id: assembler for assembler in assemblers}
        self._cancel_requests = weakref.finalize(self, client.cancel, list(self._unfinished))
        try:
            client.submit([assembler.request for assembler in assemblers], mailbox)
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._unfinished = {}
        self._cancel_requests()
        self._mailbox.put(None)

    @property
    def _is_open(self) -> bool:
        return bool(self._unfinished) and not self._client.is_closed

    def _assemble(self, letter: Letter) -> Completion | None:
        if (update := _opened(letter)) is None or (assembler := self._unfinished.get(update.id)) is None:
            return None
        piece = assembler.add(update)
        if piece and piece.finish_reason:
            self._unfinished.pop(update.id, None)
            self._client.cancel([update.id])
        return piece


class Stream(Call):
    """An iterator of pieces. Leaving its loop cancels it, and so does `cancel` from any thread."""

    def __init__(self, client: Client, assemblers: Sequence[Assembler], owner: object) -> None:
        self._letters = queue.SimpleQueue[Letter]()
        super().__init__(client, assemblers, owner, self._letters)

    def close(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Completion]:
        with self:
            while piece := next(self, None):
                yield piece

    def __next__(self) -> Completion:
        try:
            while self._is_open:
                if piece := self._assemble(self._letters.get()):
                    return piece
        except Closed:
            pass
        except BaseException:
            self.cancel()
            raise
        raise StopIteration


def complete(client: Client, assemblers: Sequence[Assembler]) -> list[Completion]:
    with Stream(client, assemblers, owner=None) as stream:
        return joined(client, assemblers, stream)


def joined(client: Client, assemblers: Sequence[Assembler], stream: Iterable[Completion]) -> list[Completion]:
    pieces: dict[tuple[int, int], list[Completion]] = {(a.prompt_index, a.request.index): [] for a in assemblers}
    for piece in stream:
        pieces[piece.prompt_index, piece.index].append(piece)
    if not all(each and each[-1].finish_reason for each in pieces.values()):
        client.check_open()  # only closing the model ends a stream early
    return list(map(join, pieces.values()))


def fetch_arrays(client: Client, request: Request) -> list[Array]:
    """A request's hidden states, if it wants them, and then its logits: each [tokens, width]."""
    mailbox = queue.SimpleQueue[Letter]()
    arrays: list[Array] = []
    done = 0
    try:
        client.submit([request], mailbox)
        while done < len(request.prompt) and (update := _opened(mailbox.get())):
            arrays = arrays or [np.empty((len(request.prompt), a.shape[1]), np.float32) for a in update.arrays]
            for array, rows in zip(arrays, update.arrays, strict=True):
                array[done : done + len(rows)] = rows
            done += len(update.arrays[0])
    finally:
        client.cancel([request.id])
    return arrays


def ask(client: Client, question: object) -> list[Any]:
    """Each rank's answer."""
    mailbox = queue.SimpleQueue[Letter]()
    query = Query(client.new_id(), question)
    try:
        client.ask(query, mailbox)
        return cast(Update, _opened(mailbox.get())).answers
    finally:
        client.cancel([query.id])
