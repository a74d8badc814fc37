"""Qwen3-VL adds more of an image's features after each of its first layers. They are given beside the embeddings."""

from dataclasses import dataclass

from shardwise.backends.interface import Operations, Rows
from shardwise.models.layers.interface import FeedForward


@dataclass(frozen=True)
class Given:
    """Some columns of the rows that a stage is given."""

    columns: range
    width: int

    def read(self, ops: Operations) -> Rows:
        rows = ops.given(self.width)
        return rows if len(self.columns) == self.width else ops.columns(rows, self.columns)


@dataclass(frozen=True)
class WithFeatures:
    """For a stage's first rank. It adds them to its partial sum, so they need no all-reduce of their own."""

    feed_forward: FeedForward
    features: Given

    def forward(self, ops: Operations, x: Rows) -> Rows:
        return ops.add(self.feed_forward.forward(ops, x), self.features.read(ops))
