"""Requests in flight, as the calling thread sees them. Leaving a call, by any road, cancels what is left of it."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from shardwise.errors import Closed, ShardwiseError
from shardwise.frontend.backpressure import Letters, Throttle
from shardwise.frontend.beam_search import BeamSearch
from shardwise.frontend.engine_client import EngineClient, Letter, Mailbox, update_in
from shardwise.frontend.outputs import Completion, OutputProcessor, join
from shardwise.frontend.rounds import Round
from shardwise.protocol.messages import Request, Update
from shardwise.tensors.dtypes import Array

if TYPE_CHECKING:
    from shardwise.frontend.inputs.image_prompts import ImagePrompt

Work = Sequence[OutputProcessor | BeamSearch]


class Call:
    """Requests that were submitted together. Its beam searches advance together, a round for each token."""

    def __init__(self, client: EngineClient, work: Work, owner: object, letters: Letters) -> None:
        """With no `owner` it is read to its end at once. It is then never paused, so timing changes no batch."""
        self._client, self._id, self._owner = client, client.new_id(), owner  # the model stays open while it streams
        self._throttle = Throttle(client, self._id, letters)
        self._mailbox: Mailbox = letters if owner is None else self._throttle
        self._unfinished = {each.request.id: each for each in work if isinstance(each, OutputProcessor)}
        self._searches = [each for each in work if isinstance(each, BeamSearch)]
        self._ready: deque[Completion] = deque()
        self._images = {key: each.images for key, each in self._unfinished.items() if each.images}  # by request
        self._in_flight: set[int] = set()
        self._cancel_requests = weakref.finalize(self, _cancel, client, self._in_flight)
        try:
            self._submit([processor.request for processor in self._unfinished.values()] + self._next_round())
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._cancel_requests()
        self._mailbox.put(None)

    @property
    def _is_open(self) -> bool:
        has_more = bool(self._ready or self._unfinished or self._searches)
        return has_more and self._cancel_requests.alive and not self._client.is_closed

    def _submit(self, requests: list[Request]) -> None:
        self._in_flight.update(request.id for request in requests)
        if not (images := {each.id: self._images.pop(each.id) for each in requests if each.id in self._images}):
            self._client.submit(requests, self._mailbox, call=self._id)
            return
        self._client.check_open()
        arguments = self._client, requests, images, self._mailbox, self._id, self._cancel_requests
        threading.Thread(target=_submit_with_images, args=arguments, name="shardwise", daemon=True).start()

    def _assemble(self, letter: Letter) -> None:
        """Adds to `_ready` whatever pieces the letter completes."""
        self._throttle.on_read()
        if isinstance(letter, Update) and letter.id in self._round.unanswered:
            self._search(letter)
        elif (update := update_in(letter)) and (processor := self._unfinished.get(update.id)):
            if piece := processor.add(update):
                self._ready.append(piece)
            if piece and piece.finish_reason:
                del self._unfinished[update.id]
                self._client.cancel([update.id])

    def _next_round(self) -> list[Request]:
        self._searches = [search for search in self._searches if search.running]
        self._beams = [(search, beam) for search in self._searches for beam in range(len(search.running))]
        new_id = self._client.new_id
        self._round = Round(new_id, [search.request(new_id(), beam) for search, beam in self._beams])
        by_beam = zip(self._round.requests, self._beams, strict=True)
        self._images |= {request.id: search.images for request, (search, _) in by_beam if search.images}
        return self._round.requests

    def _search(self, update: Update) -> None:
        self._in_flight.discard(update.id)
        if again := self._round.retry(update):
            self._submit([again])
            return
        update_in(update)
        search, beam = self._beams[self._round.place_of(update)]
        search.offer(beam, update)
        if not self._round.unanswered:
            self._ready += [result for search in self._searches for result in search.advance()]
            if requests := self._next_round():
                self._submit(requests)


def _submit_with_images(
    client: EngineClient,
    requests: list[Request],
    images: Mapping[int, "ImagePrompt"],
    mailbox: Mailbox,
    call: int,
    cancel: "weakref.finalize[..., Call]",
) -> None:
    """Once the tower has seen them all, so that its speed changes no batch. It must not keep the call alive."""
    try:
        encoded = {key: each.encode(lambda: cancel.alive) for key, each in images.items()}
        if cancel.alive:
            client.submit([replace(each, images=encoded.get(each.id)) for each in requests], mailbox, call=call)
        if not cancel.alive:  # perhaps since just before they were submitted
            client.cancel(each.id for each in requests)
    except ShardwiseError as error:
        mailbox.put(error)
    except Exception as error:  # the reader would wait in vain
        mailbox.put(ShardwiseError(f"The images cannot be encoded: {error!r}"))


def _cancel(client: EngineClient, ids: set[int]) -> None:
    client.cancel(list(ids))  # a copy, since the reading thread may be adding to them


class Stream(Call):
    """An iterator of pieces. Leaving its loop cancels it, and so does `cancel` from any thread."""

    def __init__(self, client: EngineClient, work: Work, owner: object) -> None:
        self._letters = queue.SimpleQueue[Letter]()
        super().__init__(client, work, owner, self._letters)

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
                if self._ready:
                    return self._ready.popleft()
                self._assemble(self._letters.get())
        except Closed:
            pass
        except BaseException:
            self.cancel()
            raise
        raise StopIteration


def complete(client: EngineClient, work: Work) -> list[Completion]:
    with Stream(client, work, owner=None) as stream:
        return joined(client, work, stream)


def joined(client: EngineClient, work: Work, stream: Iterable[Completion]) -> list[Completion]:
    pieces: dict[tuple[int, int], list[Completion]] = {key: [] for each in work for key in each.keys}
    for piece in stream:
        pieces[piece.prompt_index, piece.index].append(piece)
    if not all(each and each[-1].finish_reason for each in pieces.values()):
        client.check_open()  # only closing the model ends a stream early
    return list(map(join, pieces.values()))


def fetch_next_logits(client: EngineClient, requests: list[Request]) -> list[Array]:
    """A row for each request. They run in one step, if it has room."""
    mailbox, rows = queue.SimpleQueue[Letter](), dict[int, Array]()
    current = Round(client.new_id, requests)
    try:
        client.submit(current.requests, mailbox)
        while current.unanswered:
            letter = mailbox.get()
            if isinstance(letter, Update) and (again := current.retry(letter)):
                client.submit([again], mailbox)
            elif update := update_in(letter):
                rows[current.place_of(update)] = update.arrays[-1][0]
    finally:
        client.cancel(current.unanswered)
    return [rows[place] for place in range(len(requests))]


def fetch_arrays(client: EngineClient, request: Request) -> list[Array]:
    """A request's hidden states, if it wants them, and then its logits: each [tokens, width]."""
    mailbox = queue.SimpleQueue[Letter]()
    arrays: list[Array] = []
    done = 0
    try:
        client.submit([request], mailbox)
        while done < len(request.prompt) and (update := update_in(mailbox.get())):
            arrays = arrays or [np.empty((len(request.prompt), a.shape[1]), np.float32) for a in update.arrays]
            for array, rows in zip(arrays, update.arrays, strict=True):
                array[done : done + len(rows)] = rows
            done += len(update.arrays[0])
    finally:
        client.cancel([request.id])
    return arrays
