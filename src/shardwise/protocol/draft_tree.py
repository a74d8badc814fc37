"""Draft tokens, as trees. A chain is the tree in which no node has two children."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardwise.backends.interface import MOST_TREE_TOKENS, NO_STATE
from shardwise.errors import InvalidArgument, check_integer, explained

Kind = Literal["ngram", "model", "eagle"]
_DEFAULT_TOKENS: dict[Kind, int] = {"ngram": 10, "model": 5, "eagle": 5}


class Node(NamedTuple):
    parent: int  # an earlier node, or -1 for the sequence's last token
    choice: int  # 0 for the likeliest token after its parent, 1 for the next, and so on
    token: int | None = None  # None until the draft has run
    slot: int = NO_STATE  # for the model's recurrent state after it


# Depth first, with the likeliest token first. So its first nodes are a chain, and lie in the cache where they belong.
Draft = tuple[Node, ...]


@dataclass(frozen=True)
class SpeculativeConfig:
    kind: Kind
    shape: Draft  # the most that is drafted
    draft_cost: float  # of one of the draft's steps, as a share of one of the model's
    token_cost: float  # of each further token in a step, likewise


def read_shape(draft_tokens: object, kind: Kind) -> Draft:
    if not isinstance(draft_tokens, Mapping):
        count = _DEFAULT_TOKENS[kind] if draft_tokens is None else draft_tokens
        return tuple(Node(index - 1, 0) for index in range(check_integer("draft_tokens", count, 1, MOST_TREE_TOKENS)))
    with explained("A tree in draft_tokens must map each node's number to a list of its children's", InvalidArgument):
        children = _children_of(draft_tokens)
    below = [each for listed in children.values() for each in listed]
    if not 1 <= len(below) <= MOST_TREE_TOKENS:
        raise InvalidArgument(
            f"A tree in draft_tokens has 1 to {MOST_TREE_TOKENS} nodes below its root, not {len(below)}."
        )
    nodes: list[Node] = []

    def add_below(name: int, index: int) -> None:
        for choice, child in enumerate(children.get(name, ())):
            nodes.append(Node(index, choice))
            add_below(child, len(nodes) - 1)

    if len(roots := children.keys() - below) == 1 and len(set(below)) == len(below):
        add_below(roots.pop(), -1)
    if len(nodes) != len(below):
        raise InvalidArgument(
            f"draft_tokens is no tree: it needs one root, and one parent for each other node. It is {draft_tokens!r}."
        )
    return tuple(nodes)


def _children_of(tree: Mapping[Any, Any]) -> dict[int, list[int]]:
    """Numbers may be strings, as the keys of JSON are."""
    children: dict[int, list[int]] = {}
    for node, listed in tree.items():
        if isinstance(listed, str | Mapping):
            raise ValueError(f"{node!r} has {listed!r}")
        if (number := int(str(node))) in children:
            raise ValueError(f"{number} is there twice")
        children[number] = [int(str(each)) for each in listed]
    return children


def depths_of(draft: Draft) -> list[int]:
    depths: list[int] = []
    for node in draft:
        depths.append(1 if node.parent < 0 else depths[node.parent] + 1)
    return depths


def subtree(draft: Draft, kept: Sequence[int]) -> Draft:
    """Those of the nodes `kept`, in that order, whose ancestors come before them."""
    places, nodes = {-1: -1}, list[Node]()
    for index in kept:
        if draft[index].parent in places:
            places[index] = len(nodes)
            nodes.append(draft[index]._replace(parent=places[draft[index].parent]))
    return tuple(nodes)


def chain_length(draft: Draft) -> int:
    """How many of the first nodes follow one another."""
    return next((index for index, node in enumerate(draft) if node.parent != index - 1), len(draft))
