"""The draft tokens that a step checks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.backends.interface import Chunk, Segment
from shardwise.protocol.draft_tree import Draft, chain_length, subtree
from shardwise.protocol.messages import Update
from shardwise.sharding.ranges import consecutive
from shardwise.tensors.dtypes import Array


class Check(NamedTuple):
    draft: Draft  # the nodes that have a token
    planned: list[int]  # their numbers in the scheduler's draft


def checks_of(drafts: Mapping[int, Draft]) -> dict[int, Check]:
    """By request. A drafter may have left some nodes without a token."""
    kept = {key: [i for i, node in enumerate(each) if node.token is not None] for key, each in drafts.items()}
    return {key: Check(subtree(drafts[key], nodes), nodes) for key, nodes in kept.items() if nodes}


def accepted_rows(chunk: Chunk, check: Check | None, update: Update) -> list[int]:
    """Among those of the chunk's tokens, followed by its draft's."""
    own = len(chunk.tokens)
    return [*range(own), *(own + check.planned.index(node) for node in update.path if check)]


def chunks_to_run(scheduled: Sequence[Chunk], checks: Mapping[int, Check], rows: Array | None) -> list[Chunk]:
    """With their draft tokens, and with the rows that the stage before has given for all of those tokens."""
    chunks = [_extended(each, checks[each.request].draft) if each.request in checks else each for each in scheduled]
    if rows is None:
        return chunks
    runs = consecutive(len(chunk.tokens) for chunk in chunks)
    return [chunk._replace(vectors=rows[run.start : run.stop]) for chunk, run in zip(chunks, runs, strict=True)]


def _extended(chunk: Chunk, draft: Draft) -> Chunk:
    parents = () if chain_length(draft) == len(draft) else tuple(node.parent for node in draft)
    tokens = [*chunk.tokens, *(node.token or 0 for node in draft)]
    vectors = None if chunk.vectors is None else np.pad(chunk.vectors, ((0, len(draft)), (0, 0)))
    chunk = chunk._replace(tokens=tokens, outputs=chunk.outputs + len(draft), parents=parents, vectors=vectors)
    if not chunk.segments:
        return chunk
    slots = [*(node.slot for node in draft), chunk.segments[-1].target]  # the last is that of the parent -1
    return chunk._replace(segments=(*chunk.segments, *(Segment(1, slots[node.parent], node.slot) for node in draft)))
