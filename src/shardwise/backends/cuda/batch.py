"""A step's chunks as tables of integers, which reach the device in one copy."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cache_spec import blocks_for
from shardwise.backends.cuda.device import pieces_of
from shardwise.backends.interface import MOST_TREE_TOKENS, NO_STATE, Capacity, Chunk, Segment
from shardwise.backends.sparsity import Sparsity
from shardwise.tensors.dtypes import Array

TILE_TOKENS = 128
MOST_PADDING = 128  # tokens, in a step with prompts
ADAPTED_ROWS = 16  # in a tile
_FEW_TOKENS = 12  # about the most that a draft has to catch up on
_NONE = np.zeros(0, np.int32)


class Tokens(NamedTuple):
    """For one group of layers. By token, except for the blocks."""

    positions: Tensor
    slots: Tensor  # in blocks of Capacity.block_tokens, so the same on every rank; -1 for padding
    lengths: Tensor  # of its whole sequence
    tables: Tensor  # where its sequence's blocks would start, had none been left out behind a window
    blocks: Tensor  # of every group, each followed by the paths that `Batch.forks` points to
    coordinates: Tensor | None  # three for each, unless all are their positions


class Batch(NamedTuple):
    """Kernels read its tables before `wait_for_inputs`, so no kernel of the step may write to them."""

    ids: Tensor  # -1 - i stands for the token that the last step sampled in its row i
    wanted: Tensor | None  # the tokens that get logits, unless all do
    # A padded step with prompts fills up these two with a count of 0, for which a kernel must write nothing.
    singles: Tensor  # (token, 1) for each token that attends by itself
    tiles: Tensor  # (first token, count) for the others
    spans: Tensor | None  # by token, under a sparse pattern
    image_ends: Tensor | None  # by token, as a Chunk gives them, if there are images
    # By group and token, if a tree branches: (fork, path). From `fork` on, it reads the slot blocks[path + position].
    forks: list[Tensor | None]
    tokens: list[Tokens]  # by group
    sparsity: Sparsity | None
    spread: int
    # With a recurrent state:
    sequences: Tensor  # (first segment, count) for each short chunk, and then counts of 0
    prompts: Tensor  # in a step with tiles: how many other chunks there are, and then the same for each
    segments: Tensor  # (first token, count, source, target)
    # Of the tokens, and of the outputs: tiles of an adapter and ADAPTED_ROWS rows that have it, among -1s.
    adapted: tuple[Tensor, Tensor] | None = None
    has_idle_tokens: bool = False  # padding, which is neither among the singles nor in a tile
    longest: int = 0  # of its contexts, if it has tiles. A graph would freeze it.

    @staticmethod
    def of(tables: Sequence[Tensor], shape: "Shape", capacity: Capacity) -> "Batch":
        ids, wanted, singles, tiles, spans, ends, positions, lengths, coordinates, *rest = tables
        sequences, prompts, segments, adapted_tokens, adapted_outputs, *by_group, blocks = rest
        forks, slots, starts = by_group[::3], by_group[1::3], by_group[2::3]
        given = coordinates if shape.has_coordinates else None
        return Batch(
            *(ids, None if shape.wants_all else wanted, singles, tiles, spans if capacity.sparsity else None),
            ends if shape.has_images else None,
            [each if shape.has_forks else None for each in forks],
            [Tokens(positions, own, lengths, start, blocks, given) for own, start in zip(slots, starts, strict=True)],
            *(capacity.sparsity, capacity.spread, sequences, prompts, segments),
            (adapted_tokens, adapted_outputs) if shape.adapters else None,
            shape.has_idle_tokens,
        )

    def of_outputs(self) -> "Batch":
        """For attention with only the tokens that get logits, each by itself."""
        if (wanted := self.wanted) is None:
            return self

        def kept(table: Tensor | None) -> Any:
            return None if table is None else table.view(len(self.ids), -1).index_select(0, wanted).flatten()

        rows = torch.arange(len(wanted), dtype=torch.int32, device=wanted.device)
        return self._replace(
            singles=torch.stack([rows, torch.ones_like(rows)], 1).flatten(),
            tiles=self.tiles[:0],
            has_idle_tokens=False,
            spans=kept(self.spans),
            image_ends=kept(self.image_ends),
            forks=list(map(kept, self.forks)),
            tokens=[
                Tokens(kept(t.positions), kept(t.slots), kept(t.lengths), kept(t.tables), t.blocks, kept(t.coordinates))
                for t in self.tokens
            ],
        )


class Shape(NamedTuple):
    """All that the launches of a step depend on. The counts are those that its tables have room for."""

    tokens: int
    outputs: int
    singles: int
    tiles: int
    chunks: int
    wants_all: bool = False  # padding can make the counts of tokens and outputs equal even if not
    has_idle_tokens: bool = False
    has_forks: bool = False
    has_vectors: bool = False
    has_coordinates: bool = False
    has_images: bool = False
    adapters: int = 0

    @staticmethod
    def of(chunks: Sequence[Chunk], sparsity: Sparsity | None = None) -> "Shape":
        tokens, outputs = sum([len(chunk.tokens) for chunk in chunks]), sum([chunk.outputs for chunk in chunks])
        tiled = [len(chunk.tokens) - _single_count(chunk) for chunk in chunks if len(chunk.tokens) > 1]
        tiles = sum(_most_tiles(count, sparsity) for count in tiled)
        has_forks = any(_branched(chunk) for chunk in chunks if chunk.parents)
        has_vectors, has_images = any(c.vectors is not None for c in chunks), any(c.images for c in chunks)
        has_coordinates = any(c.shift or c.coordinates is not None for c in chunks)
        counts = tokens, outputs, tokens - sum(tiled), tiles, len(chunks)
        adapters = len({chunk.adapter for chunk in chunks} - {0})
        return Shape(*counts, tokens == outputs, False, has_forks, has_vectors, has_coordinates, has_images, adapters)


def is_short(chunk: Chunk) -> bool:
    """Whether it decodes, drafts or checks a draft. Its tokens then attend one by one, whatever their number."""
    if len(chunk.tokens) == 1:
        return True
    drafted = min(MOST_TREE_TOKENS, max(chunk.outputs, len(chunk.parents)))
    return chunk.start > 0 and len(chunk.tokens) <= drafted + _FEW_TOKENS


def tile_tokens(sparsity: Sparsity | None) -> int:
    return min(TILE_TOKENS, sparsity.block_size) if sparsity and sparsity.random_blocks else TILE_TOKENS


def most_items(tokens: int, capacity: Capacity) -> int:
    """In the tables of a step, each padded to 16 bytes. Sequences may share blocks, and one may have no outputs."""
    blocks = (capacity.step_outputs + 1) * blocks_for(capacity.context, capacity.block_tokens)
    for_a_group = tokens * (4 + MOST_TREE_TOKENS) + blocks + 3 * 4
    spans = 2 * capacity.sparsity.span_count if capacity.sparsity else 0
    adapted = 2 * _adapted_room(tokens, 2 * (capacity.step_outputs + 2)) * (1 + ADAPTED_ROWS)
    return tokens * (12 + spans + 9 * bool(capacity.state_slots)) + adapted + len(capacity.groups) * for_a_group


def tables_of(chunks: Sequence[Chunk], shape: Shape, capacity: Capacity) -> list[Array]:
    """Those of a Batch, in order. The padding tokens store nothing, and read at most one slot, which is in use."""
    sparsity, block_tokens = capacity.sparsity, capacity.block_tokens
    ids = [token for chunk in chunks for token in chunk.tokens]
    real, padding = len(ids), shape.tokens - len(ids)
    described = [(n := len(c.tokens), c.start, c.outputs, c.length, n == 1 or _single_count(c)) for c in chunks]
    described += [(1, 0, 0, 0, not shape.tiles)] * padding
    columns = np.fromiter(chain.from_iterable(described), np.int64).reshape(-1, 5).T
    counts = columns[0]
    sizes, starts, outputs, lengths, single_counts = columns.repeat(counts, 1)
    within = np.arange(shape.tokens) - (counts.cumsum() - counts).repeat(counts)
    places, left = starts + within, sizes - within
    wanted, singles = np.zeros(shape.outputs, np.int32), np.flatnonzero(left <= single_counts)
    with_logits = np.flatnonzero(left <= outputs)
    wanted[: len(with_logits)] = with_logits
    tiles = _NONE
    if shape.tiles:
        tiles = _pairs(*_tiles(within[:real], places[:real], (left - single_counts)[:real], sparsity), shape.tiles)
    positions = places
    if shape.has_forks:
        positions = np.array([position for chunk in chunks for position in chunk.positions()] + [0] * padding)
    ends, coordinates = positions + 1, _NONE
    if shape.has_images:
        ends[:real] = [end for chunk in chunks for end in chunk.image_ends()]
    if shape.has_coordinates:
        coordinates = np.pad(np.concatenate([chunk.all_coordinates() for chunk in chunks]).ravel(), (0, 3 * padding))
    by_group, all_blocks = list[Array](), list[Array]()
    for group in range(len(capacity.groups)):
        (blocks, by_chunk), offset = _blocks_of(chunks, group, capacity), sum(map(len, all_blocks))
        firsts = np.array(by_chunk + [len(blocks) - 1] * padding).repeat(counts)
        slots = blocks[firsts + places // block_tokens] * block_tokens + places % block_tokens
        slots[real:] = -1
        forks, paths = _forks(chunks, ends, slots, offset + len(blocks)) if shape.has_forks else (_NONE, _NONE)
        by_group += forks, slots, offset + firsts
        all_blocks += blocks, paths
    return [
        *(np.array(ids + [0] * padding), wanted, _pairs(singles, 1, shape.singles), tiles),
        *(sparsity.spans(positions).ravel() if sparsity else _NONE, ends, positions, lengths, coordinates),
        *(_segments(chunks, shape, capacity.state_slots) if capacity.state_slots else [_NONE] * 3),
        *(_adapted(chunks, with_logits, shape) if shape.adapters else (_NONE, _NONE)),
        *(*by_group, np.concatenate(all_blocks)),
    ]


def _segments(chunks: Sequence[Chunk], shape: Shape, spare_slot: int) -> list[Array]:
    """`Batch.sequences`, `prompts` and `segments`. Padding is one more prompt, or with none, a chunk for each token."""
    padding = shape.tokens - sum(len(chunk.tokens) for chunk in chunks)
    runs = [padding] if shape.tiles and padding else [1] * padding
    by_chunk = [chunk.segments for chunk in chunks] + [(Segment(count, NO_STATE, spare_slot),) for count in runs]
    counts, listed = np.array(list(map(len, by_chunk))), np.array([each for own in by_chunk for each in own])
    if not counts.all() or listed[:, 0].sum() != shape.tokens:
        raise ValueError("a chunk's segments do not cover its tokens")
    segments = np.zeros((shape.tokens, 4), np.int32)
    segments[: len(listed), 0], segments[: len(listed), 1:] = listed[:, 0].cumsum() - listed[:, 0], listed
    firsts = counts.cumsum() - counts
    if not shape.tiles:
        return [_pairs(firsts, counts, shape.chunks), _NONE, segments.ravel()]
    short = np.array([*map(is_short, chunks), *[False] * len(runs)])
    sequences, prompts = (_pairs(firsts[kept], counts[kept], shape.chunks) for kept in (short, ~short))
    return [sequences, np.append((~short).sum(), prompts), segments.ravel()]


def _adapted(chunks: Sequence[Chunk], with_logits: Array, shape: Shape) -> Iterator[Array]:
    by_token = np.repeat([chunk.adapter for chunk in chunks], [len(chunk.tokens) for chunk in chunks])
    for by_row, rows in ((by_token, shape.tokens), (by_token[with_logits], shape.outputs)):
        order = np.argsort(by_row, kind="stable")[np.count_nonzero(by_row == 0) :]
        adapters = by_row[order]
        places = (np.arange(len(order)) - np.searchsorted(adapters, adapters)) % ADAPTED_ROWS
        tiles, own = np.full((_adapted_room(rows, shape.adapters), 1 + ADAPTED_ROWS), -1), np.cumsum(places == 0) - 1
        tiles[:, 0] = 0
        tiles[own, 0], tiles[own, 1 + places] = adapters, order
        yield tiles.ravel()


def _adapted_room(rows: int, adapters: int) -> int:
    return min(rows, rows // ADAPTED_ROWS + adapters)


def _pairs(firsts: Array, counts: Array | int, room: int) -> Array:
    pairs = np.zeros((room, 2), np.int32)
    pairs[: len(firsts), 0], pairs[: len(firsts), 1] = firsts, counts
    return pairs.ravel()


def _blocks_of(chunks: Sequence[Chunk], group: int, capacity: Capacity) -> tuple[Array, list[int]]:
    """Those behind a window are left out, or a long text would cost the host as much in every group.

    Also, by chunk, where its first block is or would be.
    """
    reach, size = capacity.groups.reaches[group], capacity.block_tokens
    blocks, firsts = list[int](), []
    for chunk in chunks:
        skipped = max(0, reach.behind(chunk.start, size).stop) if reach and not reach.first else 0
        firsts.append(len(blocks) - skipped)
        blocks += chunk.tables[group][skipped : blocks_for(chunk.start + len(chunk.tokens), size)]
    return np.fromiter(blocks, np.int32, len(blocks)), firsts


def _branched(chunk: Chunk) -> int:
    """How many of the last tokens come after the tree's first chain, and so lie in slots beyond their positions."""
    nodes = len(chunk.parents)
    return next((nodes - node for node, parent in enumerate(chunk.parents) if parent != node - 1), 0)


def _single_count(chunk: Chunk) -> int:
    return len(chunk.tokens) if is_short(chunk) else _branched(chunk)


def _most_tiles(tokens: int, sparsity: Sparsity | None) -> int:
    cuts = pieces_of(tokens, sparsity.block_size) if sparsity and sparsity.random_blocks else 0
    return min(tokens, pieces_of(tokens, TILE_TOKENS) + cuts)


def _tiles(within: Array, positions: Array, left: Array, sparsity: Sparsity | None) -> tuple[Array, Array]:
    """`left` counts down the tokens of a chunk that attend in tiles. Those of a tile have the same random blocks."""
    if sparsity and sparsity.random_blocks:
        in_block = positions % sparsity.block_size
        within, left = np.minimum(within, in_block), np.minimum(left, sparsity.block_size - in_block)
    firsts = np.flatnonzero((left > 0) & (within % TILE_TOKENS == 0))[::-1]  # longer contexts start first
    return firsts, np.minimum(left[firsts], TILE_TOKENS)


def _forks(chunks: Sequence[Chunk], ends: Array, slots: Array, first_path: int) -> tuple[Array, Array]:
    """`Batch.forks`, and the paths: the slots of each branched token's ancestors off the first chain, and its own."""
    forks, paths = np.column_stack([ends, np.zeros_like(ends)]), list[int]()
    for chunk, stop in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True):
        nodes, by_node = len(chunk.parents), dict[int, list[int]]()
        for node in range(nodes - _branched(chunk), nodes):
            token = stop - nodes + node
            path = by_node[node] = [*by_node.get(chunk.parents[node], ()), slots[token]]
            fork = ends[token] - len(path)
            forks[token] = fork, first_path + len(paths) - fork
            paths += path
    return forks.ravel(), np.array(paths, np.int32)
