"""Adapters that stay apart from the weights, so that each request can have its own."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.checkpoint.digests import FileState
from shardwise.tensors.sources import TensorSource


class Change(NamedTuple):
    """A weight becomes `weight + scale * left @ right`. A linear's is [outputs, inputs], however it is stored."""

    left: TensorSource  # [rows, rank]
    right: TensorSource  # [rank, columns]
    scale: float = 1.0
    replaces: bool = False  # the weight is left out of that sum
    # DoRA scales each row of the sum to a length that it has learned: those lengths, and the sum.
    normalized: tuple[TensorSource, TensorSource] | None = None


@dataclass(frozen=True)
class UnmergedAdapter:
    name: str  # by which a request chooses it
    linears: Mapping[str, Change]  # by the name of the weight, like the next two
    tables: Mapping[str, Change]
    biases: Mapping[str, TensorSource]  # in place of the model's
    files: Sequence[FileState]
    chat_template: str | None = None
    changes_tower: bool = False  # which is left out, so that it is wrong for images
    is_always_applied: bool = False  # it is a quantized model's `adapter`, and no request chooses it

    def digest(self) -> str:
        """The same only for the same settings and weights."""
        return hashlib.sha256(" ".join(each.digest() for each in self.files).encode()).hexdigest()
