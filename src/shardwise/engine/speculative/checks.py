"""The draft tokens that a step checks."""

from collections.abc import Mapping
from typing import NamedTuple

from shardwise.backends.interface import Chunk
from shardwise.protocol.draft_tree import Draft, subtree
from shardwise.protocol.messages import Update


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
