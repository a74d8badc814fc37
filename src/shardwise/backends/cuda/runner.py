"""Queueing steps on the device: as one graph where every chunk is short, and otherwise launch by launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.batch import Batch, Shape, is_short, most_items, tables_of
from shardwise.backends.cuda.block_copier import BlockCopier
from shardwise.backends.cuda.device import Capture, pieces_of, power_of_two
from shardwise.backends.cuda.operations import CudaOperations, Workspace
from shardwise.backends.cuda.sampler import DeviceSampler, picks_of
from shardwise.backends.interface import NO_STATE, NO_TOKEN, Capacity, Chunk, Forward, Segment
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import Likeliest, Passes, Pick, tables_of_picks
from shardwise.tensors.dtypes import Array

Results = tuple[Tensor, list[Tensor]]  # logits, and captured states followed by any shared rows
_GRAPH_TOKENS = 512  # with more, launching takes little of a step's time


@dataclass(frozen=True)
class CudaSamples:
    """A step that may still be running. The next one may overwrite its logits and states, but not its tokens."""

    logits: Tensor  # [outputs, this rank's vocabulary]
    states: list[Tensor]  # the captures, then any shared rows: float32 [tokens, width]
    _sampled: Tensor
    _done: Any

    def tokens(self) -> list[int]:
        if self._done:
            self._done.synchronize()
        return self._sampled.tolist()

    def arrays(self, rows: slice, shares: bool) -> list[Array]:
        captures = self.states[:-1] if shares else self.states
        return [each[rows].float().cpu().numpy() for each in (*captures, self.logits)]

    def shared(self) -> Array:
        return self.states[-1].to("cpu", torch.float32, copy=True).numpy()

    def likeliest(self, rows: Sequence[int], count: int) -> Likeliest:
        logits = self.logits[list(rows)].float()
        scores, columns = (each.cpu().numpy() for each in logits.topk(count))
        return Likeliest(logits.logsumexp(1).tolist(), columns, scores)

    def logits_at(self, rows: Sequence[int], columns: Sequence[int]) -> list[float]:
        places = torch.tensor([rows, columns], dtype=torch.int64, device=self.logits.device)
        return self.logits[places[0], places[1]].tolist()


class CudaRunner(ModelRunner):
    """Without a sampler, as before the last stage of a pipeline, its logits have no columns by default."""

    sampler: DeviceSampler | None
    returns_logits = False

    def __init__(
        self,
        forward: Forward,
        workspace: Workspace,
        sampler: DeviceSampler | None,
        copier: BlockCopier,
        capacity: Capacity,
        capture: Capture | None,
    ) -> None:
        self._forward, self._workspace, self._copier, self._capture = forward, workspace, copier, capture
        self._gpu, self._capacity, self.sampler = workspace.gpu, capacity, sampler
        self._replays: dict[tuple[Shape, Passes], Callable[[], Results]] = {}
        # Runs a step for the first time, and says whether a graph can repeat it.
        self.graph_check: Callable[[Callable[[], Results]], tuple[Results, bool]] = lambda work: (work(), True)
        self._buffers: dict[str, Tensor] = {}
        tokens = max(capacity.step_tokens, capacity.step_outputs)
        self._graph_tokens = max(capacity.step_outputs, min(tokens, _GRAPH_TOKENS))
        picks, alignment = len(Pick._fields) * capacity.step_outputs, 4 * 32
        self._inputs = self._gpu.empty(picks + most_items(tokens, capacity) + alignment, dtype=torch.int32)

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits | CudaSamples:
        logits, states = self._launch(chunks, capturing, picks)
        if not self.sampler:
            return Logits(
                logits.float().cpu().numpy(), [each.to("cpu", torch.float32, copy=True).numpy() for each in states]
            )
        sampled, done = self.sampler.sampled[: len(picks)].to("cpu", non_blocking=True, copy=True), None
        if self._gpu.is_real:
            done = torch.cuda.Event()
            done.record()
        return CudaSamples(logits, states, sampled, done)

    def warm_up(self) -> None:
        """Compiles the usual kernels, and meets any lack of memory before a request does. All ranks must call it."""
        capacity, outputs = self._capacity, self._capacity.step_outputs
        tokens = min(capacity.step_tokens, capacity.context, capacity.cache_tokens)
        tables = [list(range(pieces_of(tokens, capacity.block_tokens)))] * len(capacity.groups)
        longest, single = (
            Chunk([0] * count, 0, tables, min(count, outputs), segments=(Segment(count, NO_STATE, 0),))
            for count in (tokens, 1)
        )
        for chunks in ([longest], [longest._replace(outputs=1)], [single] * outputs, [single]):
            picks = [Pick()] * sum(chunk.outputs for chunk in chunks)
            if isinstance(result := self.run(chunks, picks=picks), CudaSamples):
                result.tokens()

    def _launch(self, chunks: Sequence[Chunk], capturing: bool, picks: Sequence[Pick]) -> Results:
        real, passes = Shape.of(chunks), Passes.of(picks)
        adapted = chunks if any(chunk.adapter for chunk in chunks) else ()
        is_graph = not capturing and not adapted and self._suits_graph(chunks, real)
        shape = self._padded(real) if is_graph else real
        self._copier(chunks)
        padded_picks = tables_of_picks([*picks, *[Pick()] * (shape.outputs - len(picks))]) if self.sampler else []
        places = self._upload([*padded_picks, *tables_of(chunks, shape, self._capacity)])
        vectors = self._upload_vectors(chunks, shape.tokens, is_graph) if shape.has_vectors else None
        work = partial(self._run, places, vectors, shape, passes, capturing, is_graph, adapted)
        if self._capture and is_graph and (shape, passes) not in self._replays:
            # Running it compiles the kernels. Capturing runs nothing.
            (logits, states), is_static = self.graph_check(work)
            self._replays[shape, passes] = self._capture(work) if is_static else work
        else:
            logits, states = self._replays[shape, passes]() if is_graph else work()
        return logits[: real.outputs], [each[: real.tokens] for each in states]

    def _suits_graph(self, chunks: Sequence[Chunk], shape: Shape) -> bool:
        """NCCL needs all the ranks to replay, or none, and only rank 0 has the vectors of embedded prompts."""
        is_small = self._capture is not None and shape.tokens <= self._graph_tokens
        return is_small and all(is_short(chunk) and NO_TOKEN not in chunk.tokens for chunk in chunks)

    def _padded(self, shape: Shape) -> Shape:
        outputs = min(self._capacity.step_outputs, _rounded_up(shape.outputs))
        tokens = outputs if shape.wants_all else min(self._graph_tokens, _rounded_up(shape.tokens))
        return Shape(tokens, outputs, *shape[2:])

    def _upload(self, tables: Sequence[Array]) -> list[slice]:
        """Each table starts on 16 bytes, as Triton compiles for. Only the last one's size differs within a graph."""
        starts = [0, *accumulate(pieces_of(len(table), 4) * 4 for table in tables)]
        places = [slice(start, start + len(table)) for start, table in zip(starts, tables, strict=False)]
        packed = np.zeros(places[-1].stop, np.int32)
        for place, table in zip(places, tables, strict=True):
            packed[place] = table
        self._gpu.write(self._inputs[: len(packed)], packed)
        return [*places[:-1], slice(places[-1].start, None)]

    def _upload_vectors(self, chunks: Sequence[Chunk], tokens: int, is_graph: bool) -> Tensor:
        width = next(chunk.vectors.shape[1] for chunk in chunks if chunk.vectors is not None)
        vectors = np.zeros((tokens, width), np.float32)
        for chunk, stop in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True):
            if chunk.vectors is not None:
                vectors[stop - len(chunk.tokens) : stop] = chunk.vectors
        if not is_graph:
            return self._gpu.tensor(vectors)
        target = self._buffer("vectors", self._graph_tokens, width, torch.float32)[:tokens]
        self._gpu.write(target, vectors)
        return target

    def _run(
        self,
        places: Sequence[slice],
        vectors: Tensor | None,
        shape: Shape,
        passes: Passes,
        capturing: bool,
        is_graph: bool,
        adapted: Sequence[Chunk],
    ) -> Results:
        tables, count = [self._inputs[place] for place in places], len(Pick._fields) if self.sampler else 0
        batch = Batch.of(tables[count:], shape, self._capacity)
        operations = CudaOperations(self._workspace, batch, vectors, capturing, adapted)
        logits, shared = self._forward(operations), operations.shared
        if self.sampler:
            self.sampler(logits, picks_of(tables[:count]), passes)
        elif not self.returns_logits:
            logits = self._gpu.empty(shape.outputs, 0)
        if is_graph:  # which would keep results of its own for good
            logits = self._kept("logits", self._capacity.step_outputs, logits)
            shared = [self._kept("shared", self._graph_tokens, each) for each in shared]
        return logits, operations.captured + shared

    def _kept(self, name: str, most_rows: int, rows: Tensor) -> Tensor:
        return self._buffer(name, most_rows, rows.shape[1], rows.dtype)[: len(rows)].copy_(rows)

    def _buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """One for all the graphs. A step runs before it is captured, so this is not made in their memory."""
        if name not in self._buffers:
            self._buffers[name] = self._gpu.empty(rows, width, dtype=dtype)
        return self._buffers[name]


def _rounded_up(rows: int) -> int:
    return power_of_two(rows) if rows < 32 else pieces_of(rows, 32) * 32
