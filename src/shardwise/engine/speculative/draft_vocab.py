"""An EAGLE-3 head scores only some tokens. Samplers want a rank's whole range, so the others get minus infinity."""

from collections.abc import Callable, Sequence

import numpy as np

from shardwise.backends.interface import Chunk, Operations, Rows, StepRunner
from shardwise.tensors.dtypes import Array


def spread_on_host(run: StepRunner, places: Array, width: int) -> StepRunner:
    def spread(chunks: Sequence[Chunk], capturing: bool) -> tuple[Array, list[Array]]:
        logits, states = run(chunks, capturing)
        rows = np.full((len(logits), width), -np.inf, np.float32)
        rows[:, places] = logits[:, : len(places)]
        return rows, states

    return spread


def spread_on_device(forward: Callable[[Operations], Rows], places: Rows, width: int) -> Callable[[Operations], Rows]:
    """`places` is on the device already, since a graph cannot copy it there."""

    def spread(ops: Operations) -> Rows:
        logits = forward(ops)
        return logits.new_full((len(logits), width), -np.inf).index_copy_(1, places, logits[:, : len(places)])

    return spread
