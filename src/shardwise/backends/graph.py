"""The decoder's forward, recorded once as a graph that a backend lowers to a program of its own."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from shardwise.backends.interface import (
    Activation,
    Attention,
    Convolution,
    Forward,
    GroupNorm,
    Indexer,
    LatentAttention,
    Matrix,
    Mlp,
    Norm,
    Projection,
    Recurrence,
    Routing,
)


class Node(NamedTuple):
    """A call of one of the `Operations`, and the shape of its result."""

    op: str
    inputs: tuple[int, ...]  # the nodes that gave its rows
    arguments: tuple[Any, ...]  # the others, in order
    width: int
    outputs_only: bool  # it has rows only for the tokens that get logits


class Graph:
    """While it records, it stands in for the `Operations`, and rows are indices of its nodes."""

    def __init__(self, forward: Forward) -> None:
        self.nodes: list[Node] = []
        self.logits: int = forward(self)

    def embed(self, table: Matrix, first: int, by_position: bool = False, scale: float = 1.0) -> int:
        return self._add("embed", (), table, first, by_position, scale, width=table.inputs)

    def given(self, width: int) -> int:
        return self._add("given", (), width=width)

    def linear(self, x: int, projection: Projection) -> int:
        return self._add("linear", (x,), projection, width=projection.matrix.outputs)

    def linears(self, x: int, projections: Sequence[Projection]) -> int:
        return reduce(self.join, (self.linear(x, each) for each in projections))

    def experts(self, x: int, router_logits: int, experts: Sequence[Mlp], routing: Routing) -> int:
        return self._add("experts", (x, router_logits), experts, routing)

    def attend(self, qkv: int, attention: Attention) -> int:
        heads = len(attention.share.heads) if attention.share else attention.group_starts[-1]
        return self._add("attend", (qkv,), attention, width=heads * attention.head_dim)

    def convolve(self, x: int, convolution: Convolution) -> int:
        return self._add("convolve", (x,), convolution, width=convolution.weight.shape[1])

    def attend_latent(
        self, queries: int, latent: int, key: int, attention: LatentAttention, selection: int | None = None
    ) -> int:
        inputs = (queries, latent, key) if selection is None else (queries, latent, key, selection)
        return self._add("attend_latent", inputs, attention, width=len(attention.own) * attention.value_dim)

    def select(self, queries: int, key: int, weights: int, indexer: Indexer) -> int:
        return self._add("select", (queries, key, weights), indexer, width=indexer.chosen)

    def recur(self, qkv: int, steps: int, recurrence: Recurrence) -> int:
        return self._add("recur", (qkv, steps), recurrence, width=recurrence.heads * recurrence.value_dim)

    def norm(self, x: int, norm: Norm) -> int:
        return self._add("norm", (x,), norm)

    def group_norm(self, x: int, norm: GroupNorm) -> int:
        return self._add("group_norm", (x,), norm)

    def add(self, a: int, b: int) -> int:
        return self._add("add", (a, b))

    def scale(self, x: int, factor: float) -> int:
        return self._add("scale", (x,), factor)

    def multiply(self, x: int, gate: int, activation: Activation | None = None) -> int:
        return self._add("multiply", (x, gate), activation)

    def columns(self, x: int, kept: range) -> int:
        return self._add("columns", (x,), kept, width=len(kept))

    def join(self, a: int, b: int) -> int:
        return self._add("join", (a, b), width=self.nodes[a].width + self.nodes[b].width)

    def reduce(self, partial: int) -> int:
        return self._add("reduce", (partial,))

    def keep_outputs(self, x: int) -> int:
        return self._add("keep_outputs", (x,))

    def capture(self, x: int) -> None:
        self._add("capture", (x,))

    def share(self, x: int) -> None:
        self._add("share", (x,))

    def _add(self, op: str, inputs: tuple[int, ...], *arguments: Any, width: int | None = None) -> int:
        """By default the result has the shape of the first input."""
        width = self.nodes[inputs[0]].width if width is None else width
        outputs_only = op == "keep_outputs" or (bool(inputs) and self.nodes[inputs[0]].outputs_only)
        self.nodes.append(Node(op, inputs, arguments, width, outputs_only))
        return len(self.nodes) - 1
