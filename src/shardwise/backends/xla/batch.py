"""Cutting a step into runs of static shapes: a piece of one prompt, or single tokens of any sequences."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.backends.cache_spec import blocks_for
from shardwise.backends.interface import BLOCK_TOKENS, FREED, Capacity, Chunk
from shardwise.backends.xla.settings import Buckets, fitting
from shardwise.tensors.dtypes import Array

_UNSEEN = 2**30  # a position after every token's


class Shape(NamedTuple):
    sequences: int
    tokens: int  # of each; one of the two is 1
    context: int


class Batch(NamedTuple):
    """Tables of int32. The first five are by token."""

    ids: Any
    positions: Any
    slots: Any  # [groups of layers, tokens]
    lengths: Any  # of its whole sequence
    spans: Any  # [tokens, spans, start and stop], under a sparse pattern
    lasts: Any  # by sequence: the token that gets logits
    blocks: Any  # [groups of layers, sequences, context / BLOCK_TOKENS]: those that some group has not freed
    keys: Any  # [sequences, context]: the position of each of their slots

    @staticmethod
    def within(table: Any, shape: Shape, capacity: Capacity) -> "Batch":
        """Parts of one table, since each transfer to the devices costs time."""
        tables, start = [], 0
        for each in _shapes(shape, capacity):
            tables.append(table[start : (start := start + int(np.prod(each)))].reshape(each))
        return Batch(*tables)


def table_size(shape: Shape, capacity: Capacity) -> int:
    return sum(int(np.prod(each)) for each in _shapes(shape, capacity))


def _shapes(shape: Shape, capacity: Capacity) -> list[tuple[int, ...]]:
    sequences, tokens, context = shape.sequences, shape.sequences * shape.tokens, shape.context
    spans = tokens, capacity.sparsity.span_count if capacity.sparsity else 0, 2
    slots, blocks = (len(capacity.groups), tokens), (len(capacity.groups), sequences, context // BLOCK_TOKENS)
    return [(tokens,), (tokens,), slots, (tokens,), spans, (sequences,), blocks, (sequences, context)]


class Run(NamedTuple):
    shape: Shape
    table: Array
    vectors: Array | None  # by token, with padding
    tokens: int  # the real ones, which come first
    outputs: list[int]  # for each real sequence: which of the step's outputs its logits are, or -1


class _Source:
    """A chunk, as arrays."""

    def __init__(self, chunk: Chunk, first_output: int) -> None:
        self.chunk, count = chunk, len(chunk.tokens)
        self.positions = chunk.positions()
        self.outputs = [-1] * (count - chunk.outputs) + list(range(first_output, first_output + chunk.outputs))
        tables = np.array([each[: blocks_for(chunk.start + count, BLOCK_TOKENS)] for each in chunk.tables], np.int32)
        self.live = np.flatnonzero((tables != FREED).any(0))
        # Only padding sees a block that just some groups have freed. One of its own stands in, which holds no NaN.
        self.tables = np.where(tables == FREED, tables[:, chunk.start // BLOCK_TOKENS, None], tables)

    def context(self, stop: int) -> int:
        """How many slots the chunk's tokens before `stop` may read, in whole blocks."""
        unread = len(self.tables[0]) - 1 - (self.chunk.start + stop - 1) // BLOCK_TOKENS
        return (len(self.live) - unread) * BLOCK_TOKENS


class _Piece(NamedTuple):
    source: _Source
    start: int
    stop: int


def runs_of(chunks: Sequence[Chunk], buckets: Buckets, capacity: Capacity) -> Iterator[Run]:
    """In order, since a chunk may read blocks that an earlier one fills. Tokens with logits or in a tree go singly."""
    singles, outputs = list[_Piece](), 0
    for chunk in chunks:
        source, count = _Source(chunk, outputs), len(chunk.tokens)
        together = count - max(len(chunk.parents), chunk.outputs if chunk.outputs > 1 else 0)
        if together > 1:
            yield from _of_singles(singles, buckets, capacity)
            yield from _of_prompt(source, together, buckets, capacity)
            singles = []
        singles += (_Piece(source, token, token + 1) for token in range(together if together > 1 else 0, count))
        outputs += chunk.outputs
    yield from _of_singles(singles, buckets, capacity)


def _of_prompt(source: _Source, count: int, buckets: Buckets, capacity: Capacity) -> Iterator[Run]:
    start = 0
    while start < count:
        stop = min(count, start + buckets.prompts(buckets.context(source.context(count)))[-1])
        context = buckets.context(source.context(stop))
        stop = min(stop, start + (size := fitting(buckets.prompts(context), stop - start)))
        yield _run([_Piece(source, start, stop)], Shape(1, size, context), capacity)
        start = stop


def _of_singles(singles: Sequence[_Piece], buckets: Buckets, capacity: Capacity) -> Iterator[Run]:
    while singles:
        count, context = 0, 0
        for piece in singles:
            longest = max(context, buckets.context(piece.source.context(piece.stop)))
            if count >= buckets.batches(longest)[-1]:
                break
            count, context = count + 1, longest
        yield _run(singles[:count], Shape(fitting(buckets.batches(context), count), 1, context), capacity)
        singles = singles[count:]


def _run(pieces: Sequence[_Piece], shape: Shape, capacity: Capacity) -> Run:
    """Padding tokens see nothing, and are stored in the spare block."""
    table = np.zeros(table_size(shape, capacity), np.int32)
    batch, vectors = Batch.within(table, shape, capacity), None
    batch.slots[:], batch.keys[:] = capacity.cache_blocks * BLOCK_TOKENS, _UNSEEN
    for row, (source, start, stop) in enumerate(pieces):
        chunk, own = source.chunk, slice(row, row + stop - start)  # there is one piece, or each has one token
        places, context = np.arange(chunk.start + start, chunk.start + stop), source.context(stop)
        batch.ids[own], batch.positions[own] = chunk.tokens[start:stop], source.positions[start:stop]
        batch.slots[:, own] = source.tables[:, places // BLOCK_TOKENS] * BLOCK_TOKENS + places % BLOCK_TOKENS
        batch.lengths[own], batch.lasts[row] = chunk.length, own.stop - 1
        live = source.live[: context // BLOCK_TOKENS]
        batch.blocks[:, row, : len(live)] = source.tables[:, live]
        batch.keys[row, :context] = (live[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
        if (node := start + len(chunk.parents) - len(chunk.tokens)) >= 0:
            end = context - BLOCK_TOKENS + places[0] % BLOCK_TOKENS + 1
            batch.keys[row, end - node - 1 : end] = _path_to(node, source)
        if chunk.vectors is not None:
            vectors = np.zeros((len(batch.ids), chunk.vectors.shape[1]), np.float32) if vectors is None else vectors
            vectors[own] = chunk.vectors[start:stop]
    if capacity.sparsity:
        batch.spans[:] = capacity.sparsity.spans(batch.positions)
    tokens = sum(piece.stop - piece.start for piece in pieces)
    return Run(shape, table, vectors, tokens, [source.outputs[stop - 1] for source, _, stop in pieces])


def _path_to(node: int, source: _Source) -> list[int]:
    """The positions of a tree's tokens up to this one, which sees only its ancestors and itself."""
    parents, positions = source.chunk.parents, [_UNSEEN] * (node + 1)
    while node >= 0:
        positions[node], node = source.positions[node - len(parents)], parents[node]
    return positions
