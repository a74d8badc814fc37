"""Ways to get the pieces of a matrix, given a function that reads each."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

Piece = TypeVar("Piece")


class PieceReader(Protocol):
    def __call__(self, reads: Iterable[Callable[[], Piece]], /) -> Iterator[Piece]:
        """In order."""


def read_in_turn(reads: Iterable[Callable[[], Piece]]) -> Iterator[Piece]:
    return (read() for read in reads)


def read_nothing(reads: Iterable[Callable[[], Piece]]) -> Iterator[Piece]:
    return iter(())


@contextmanager
def reading_on_threads(threads: int) -> Iterator[PieceReader]:
    """Few pieces are read ahead, so they add little to peak memory."""

    def read_ahead(reads: Iterable[Callable[[], Piece]]) -> Iterator[Piece]:
        pending = deque[Future[Piece]]()
        for read in reads:
            pending.append(pool.submit(read))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    with ThreadPoolExecutor(threads, initializer=partial(np.seterr, **np.geterr())) as pool:
        yield read_ahead if threads > 1 else read_in_turn
