"""Queueing steps on the device: as one graph where every sequence adds a token, and otherwise launch by launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.batch import Batch, tables_of
from shardwise.backends.cuda.card import Card, pieces_of, power_of_two
from shardwise.backends.cuda.operations import CudaOperations, Workshop
from shardwise.backends.cuda.sampler import DeviceSampler, Pick, Picks, Stages
from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk, Operations, Rows
from shardwise.checkpoint.dtypes import Array

Results = tuple[Tensor, list[Tensor]]  # logits, and captured states
Work = Callable[[], Results]


@dataclass(frozen=True)
class Queued:
    """A step that may still be running. The next one may overwrite its logits and states, but not its tokens."""

    logits: Tensor  # [outputs, this rank's vocabulary]
    states: list[Tensor]
    _sampled: Tensor
    _done: Any

    def tokens(self) -> list[int]:
        """Waits for them. -1 stands for logits that were not finite."""
        if self._done:
            self._done.synchronize()
        return self._sampled.tolist()


class Graphs:
    """They share their working memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            results = work()

        def replay() -> Results:
            graph.replay()
            return results

        return replay


class Steps:
    def __init__(
        self,
        forward: Callable[[Operations], Rows],
        workshop: Workshop,
        sampler: DeviceSampler,
        capacity: Capacity,
        capture: Callable[[Work], Work] | None,
    ) -> None:
        self._forward, self._workshop, self._capture = forward, workshop, capture
        self.card: Card = workshop.card
        self.sampler, self.capacity = sampler, capacity
        self._replays: dict[tuple[int, Stages], Work] = {}
        self._logits: Tensor | None = None
        # Sequences may share blocks, and one chunk of a step may have no outputs.
        blocks = (capacity.step_outputs + 1) * pieces_of(capacity.context, BLOCK_TOKENS)
        self._inputs = self.card.empty(
            20 * (max(capacity.step_tokens, capacity.step_outputs) + 4) + blocks, dtype=torch.int32
        )

    def start(self, chunks: Sequence[Chunk], picks: Sequence[Pick], capturing: bool = False) -> Queued:
        """`picks` has one for each output."""
        is_graph = self._capture is not None and not capturing and all(len(c.tokens) == c.outputs == 1 for c in chunks)
        size, stages = len(picks), Stages.of(picks)
        if is_graph:
            size = min(self.capacity.step_outputs, power_of_two(size) if size < 32 else pieces_of(size, 32) * 32)
        padding = size - len(picks)
        places = self._upload([*Picks.tables_of([*picks, *[Pick()] * padding]), *tables_of(chunks, padding)])
        work = partial(self._run, places, stages, capturing, is_graph)
        logits, states = self._replays.get((size, stages), work)() if is_graph else work()
        sampled, done = self.sampler.sampled[: len(picks)].to("cpu", non_blocking=True, copy=True), None
        if self.card.is_real:
            done = torch.cuda.Event()
            done.record()
        if self._capture and is_graph and (size, stages) not in self._replays:
            # Running it has compiled the kernels. Capturing runs nothing.
            self._replays[size, stages] = self._capture(work)
        return Queued(logits[: len(picks)], states, sampled, done)

    def warm_up(self) -> None:
        """Before any request: compiles the usual kernels, and meets any lack of memory now."""
        tokens, outputs = min(self.capacity.step_tokens, self.capacity.context), self.capacity.step_outputs
        longest = Chunk([0] * tokens, 0, list(range(pieces_of(tokens, BLOCK_TOKENS))), min(tokens, outputs))
        single = Chunk([0], 0, [0], 1)
        for chunks in ([longest], [longest._replace(outputs=1)], [single] * outputs, [single]):
            self.start(chunks, [Pick()] * sum(chunk.outputs for chunk in chunks)).tokens()

    def _upload(self, tables: Sequence[Array]) -> list[slice]:
        """Each table starts on 16 bytes, as Triton compiles for. Only the last one's size differs within a graph."""
        starts = [0, *accumulate(pieces_of(len(table), 4) * 4 for table in tables)]
        places = [slice(start, start + len(table)) for start, table in zip(starts, tables, strict=False)]
        packed = np.zeros(places[-1].stop, np.int32)
        for place, table in zip(places, tables, strict=True):
            packed[place] = table
        self.card.write(self._inputs[: len(packed)], packed)
        return [*places[:-1], slice(places[-1].start, None)]

    def _run(self, places: Sequence[slice], stages: Stages, capturing: bool, is_graph: bool) -> Results:
        tables, count = [self._inputs[place] for place in places], len(Picks._fields)
        operations = CudaOperations(self._workshop, Batch.of(tables[count:]), capturing)
        logits = self._forward(operations)
        self.sampler(logits, Picks.of(tables[:count]), stages)
        if is_graph:  # which would keep logits of its own for good
            if self._logits is None:
                self._logits = logits.new_empty(self.capacity.step_outputs, logits.shape[1])
            logits = self._logits[: len(logits)].copy_(logits)
        return logits, operations.captured
