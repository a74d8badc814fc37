"""Recurrent state as torch tensors, running a step's segments, and the convolution."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.interface import NO_STATE, Chunk, Convolution
from shardwise.backends.reference.activations import activated
from shardwise.backends.reference.workspace import Workspace, upload
from shardwise.backends.state_cache import StateCache
from shardwise.tensors.dtypes import Array

_MOST_SEGMENTS, _MOST_ON_CPU = 64, 4  # at once, since each has a copy of its state


class TorchState(StateCache):
    def __init__(self, slots: int, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(slots, shape)
        self.values = torch.empty(slots, *shape, dtype=torch.float32, device=device)

    def read(self, slot: int) -> Array:
        return self.values[slot].to("cpu", copy=True).numpy()

    @torch.inference_mode()
    def write(self, slot: int, values: Array) -> None:
        self.values[slot] = torch.tensor(values)


class _Batch(NamedTuple):
    """Of segments with equal lengths."""

    rows: Tensor  # [segments, tokens]
    sources: Tensor
    is_fresh: Tensor | None  # if any starts from zeros
    targets: Tensor


class Segments:
    """A step's. The first ones of all its chunks run together as far as their lengths allow, and then the next."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        alike, row = defaultdict[tuple[int, int], list[tuple[int, int, int]]](list), 0
        for chunk in chunks:
            if sum(segment.tokens for segment in chunk.segments) != len(chunk.tokens):
                raise ValueError("a chunk's segments do not cover its tokens")
            for turn, (tokens, source, target) in enumerate(chunk.segments):
                alike[turn, tokens].append((row, source, target))
                row += tokens
        self._batches, most = [], _MOST_ON_CPU if device.type == "cpu" else _MOST_SEGMENTS
        for (_, tokens), segments in sorted(alike.items()):
            for first in range(0, len(segments), most):
                starts, sources, targets = np.array(segments[first : first + most]).T
                is_fresh = upload(sources == NO_STATE, device, np.bool_) if NO_STATE in sources else None
                rows, held = upload(starts[:, None] + np.arange(tokens), device), upload(sources.clip(0), device)
                self._batches.append(_Batch(rows, held, is_fresh, upload(targets, device)))

    def run(self, state: TorchState, advance: Callable[..., tuple[Tensor, Tensor]], out: Tensor, *rows: Tensor) -> None:
        """`advance` takes states and rows [segments, tokens, ...]. It gives the rows of `out`, and the later states."""
        for batch in self._batches:
            before = state.values.index_select(0, batch.sources)
            if batch.is_fresh is not None:
                before.transpose(0, -1).masked_fill_(batch.is_fresh, 0)
            out[batch.rows], state.values[batch.targets] = advance(before, *(each[batch.rows] for each in rows))


def convolve(segments: Segments, x: Tensor, convolution: Convolution, workspace: Workspace) -> Tensor:
    weight = workspace.floats(convolution.weight)
    out = weight.new_empty(len(x), weight.shape[1])

    def advance(before: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        inputs, count, (first, *others) = torch.cat([before, own], 1), own.shape[1], weight.unbind()
        total = inputs[:, :count] * first
        for tap, factors in enumerate(others, 1):
            total.addcmul_(inputs[:, tap : tap + count], factors)
        return total, inputs[:, count:]

    segments.run(convolution.state, advance, out, x[:, : weight.shape[1]])
    if convolution.bias is not None:
        out += workspace.floats(convolution.bias)
    return activated(out, None, convolution.activation)
