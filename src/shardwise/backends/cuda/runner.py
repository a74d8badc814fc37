"""Queueing steps on the device: padded and as graphs if they are small, and otherwise launch by launch."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.batch import Batch, Shape, most_items, tables_of
from shardwise.backends.cuda.block_copier import BlockCopier
from shardwise.backends.cuda.buckets import Buckets
from shardwise.backends.cuda.compiler import compile_kernels_of
from shardwise.backends.cuda.device import Capture, pieces_of
from shardwise.backends.cuda.graphs import Check, Graphs, Work, unchecked
from shardwise.backends.cuda.operations import CudaOperations, Workspace
from shardwise.backends.cuda.sampler import DeviceSampler, picks_of
from shardwise.backends.interface import NO_STATE, NO_TOKEN, Capacity, Chunk, Forward, Segment
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.reference.samples import TorchSamples
from shardwise.backends.sampling import Passes, Pick, tables_of_picks
from shardwise.tensors.dtypes import Array

Results = tuple[Tensor, list[Tensor]]  # logits, and captured states followed by any shared rows
_CAPTURING_SECONDS = 3.0  # at start-up. A GPU that needs more gains little from the graphs of prompts.
_USUAL_PASSES = [Passes._make((*each, False)) for each in product((False, True), repeat=3)]  # all but min_p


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
        self._forward, self._workspace, self._copier = forward, workspace, copier
        self._gpu, self._capacity, self.sampler = workspace.gpu, capacity, sampler
        self._buckets, self.graphs = Buckets(capacity), Graphs(capture) if capture else None
        self.graph_check: Check = unchecked  # of the forward
        self._is_nearly_full = False
        self._buffers: dict[str, Tensor] = {}
        tokens = max(capacity.step_tokens, capacity.step_outputs)
        picks, alignment = len(Pick._fields) * capacity.step_outputs, 4 * 32
        self._inputs = self._gpu.empty(picks + most_items(tokens, capacity) + alignment, dtype=torch.int32)

    def run(
        self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()
    ) -> Logits | TorchSamples:
        logits, states = self.queue(chunks, capturing, picks)
        if not self.sampler:
            return Logits(
                logits.float().cpu().numpy(), [each.to("cpu", torch.float32, copy=True).numpy() for each in states]
            )
        sampled, done = self.sampler.sampled[: len(picks)].to("cpu", non_blocking=True, copy=True), None
        if self._gpu.is_real:
            done = torch.cuda.Event()
            done.record()
        return TorchSamples(logits, states, sampled, done)

    def warm_up(self, captures: bool = True) -> None:
        """Compiles the usual kernels, captures the usual graphs, and meets any lack of memory before a request does.

        All ranks must call it, and only while the cache is empty. Those graphs serve no step that has vectors.
        """
        if self._gpu.is_real:
            compile_kernels_of(self.rehearse)
        longest = self._longest()
        for chunks in ([longest], [longest._replace(outputs=1)], [self._dummy(1, 1)] * self._capacity.step_outputs):
            if isinstance(result := self.run(chunks, picks=[Pick()] * sum(c.outputs for c in chunks)), TorchSamples):
                result.tokens()
        self._is_nearly_full = self._holds_on_any_rank(self._gpu.is_nearly_full())
        if captures and self.graphs:
            prompting = self._buckets.prompting() if self._may_pad_prompts else []
            # The others fit in the largest's memory.
            self._capture_ahead(self.graphs, [*prompting[-1:], *self._buckets.decoding(), *prompting[:-1]])

    def rehearse(self) -> None:
        """Launches the usual kernels, for a caller that only compiles them. So it drops the workspace that it fills."""
        workspace, self._workspace = self._workspace, replace(self._workspace)
        decoding, prompting, longest = self._buckets.decoding(), self._buckets.prompting(), self._longest()
        shapes = [*decoding, *prompting[:7], *prompting[-1:]]  # kernels differ mostly where the tokens are few
        shapes += [each._replace(adapters=1) for each in (decoding[0], *prompting[-1:])]
        try:
            for chunk in (longest, longest._replace(outputs=1)):
                self._work([chunk], Shape.of([chunk], self._capacity.sparsity), [])()
            for shape in shapes:
                logits, _ = self._work([self._dummy(1, 1)], shape, [])()
                for passes in _USUAL_PASSES if shape.tokens <= 2 else _USUAL_PASSES[:1]:
                    self._sample(logits, passes)
        finally:
            self._workspace = workspace

    def _capture_ahead(self, graphs: Graphs, shapes: Sequence[Shape]) -> None:
        deadline = time.monotonic() + _CAPTURING_SECONDS
        for shape in shapes:
            work = self._work([self._dummy(1, 1)], shape, [], is_graph=True)
            graphs.run(shape, work, self.graph_check)
            graphs.capture(shape, work)
            if self._holds_on_any_rank(time.monotonic() > deadline):
                return

    def _holds_on_any_rank(self, condition: bool) -> bool:
        """It waits for the device."""
        return bool(self._workspace.communicator.all_reduce(self._gpu.tensor(np.array([condition], np.float32))))

    def _longest(self) -> Chunk:
        tokens = min(self._capacity.step_tokens, self._capacity.context, self._capacity.cache_tokens)
        return self._dummy(tokens, min(tokens, self._capacity.step_outputs))

    def _dummy(self, tokens: int, outputs: int) -> Chunk:
        tables = [list(range(pieces_of(tokens, self._capacity.block_tokens)))] * len(self._capacity.groups)
        return Chunk([0] * tokens, 0, tables, outputs, segments=(Segment(tokens, NO_STATE, 0),))

    def queue(self, chunks: Sequence[Chunk], capturing: bool, picks: Sequence[Pick]) -> Results:
        """As `run`, with nothing copied back."""
        real, passes = Shape.of(chunks, self._capacity.sparsity), Passes.of(picks)
        self._copier(chunks)
        if self.graphs and not capturing and self._suits_graph(chunks, real):
            shape, rows = self._buckets.padded(real), self._buckets.rows(real.outputs)
            work = self._work(chunks, shape, [*picks, *[Pick()] * (rows - len(picks))], is_graph=True)
            logits, states = self.graphs.run(shape, work, self.graph_check)
            if self.sampler and rows:  # a graph of its own, or each kind of sampling would need all the shapes again
                self.graphs.run((rows, passes), partial(self._sample, logits[:rows], passes))
        else:
            logits, states = self._work(chunks, real, picks, capturing=capturing)()
            self._sample(logits, passes)
        return logits[: real.outputs], [each[: real.tokens] for each in states]

    @property
    def _may_pad_prompts(self) -> bool:
        """Graphs of prompts keep their working memory for good, and an indexer's is sized for the longest context."""
        return not self._is_nearly_full and not self._workspace.has_indexer

    def _suits_graph(self, chunks: Sequence[Chunk], shape: Shape) -> bool:
        """NCCL needs all the ranks to replay, or none, and only rank 0 has the vectors of embedded prompts."""
        if shape.tokens > self._buckets.most_tokens or (shape.tiles and not self._may_pad_prompts):
            return False
        return not any(NO_TOKEN in chunk.tokens for chunk in chunks)

    def _work(
        self,
        chunks: Sequence[Chunk],
        shape: Shape,
        picks: Sequence[Pick],
        is_graph: bool = False,
        capturing: bool = False,
    ) -> Work:
        """Uploads a step, and gives the forward on it. The picks come first, so only their number places them."""
        fields = np.zeros(len(Pick._fields) * _aligned(shape.outputs), np.int32)
        if self.sampler and picks:
            by_field = fields[: len(Pick._fields) * _aligned(len(picks))].reshape(len(Pick._fields), -1)
            by_field[:, : len(picks)] = tables_of_picks(picks)
        _, *places = self._upload([fields, *tables_of(chunks, shape, self._capacity)])
        vectors = self._upload_vectors(chunks, shape.tokens, is_graph) if shape.has_vectors else None
        longest = max(chunk.start + len(chunk.tokens) for chunk in chunks) if shape.tiles else 0
        return partial(self._run, places, vectors, shape, longest, capturing, is_graph)

    def _upload(self, tables: Sequence[Array]) -> list[slice]:
        """Only the last table's size differs within a graph."""
        starts = [0, *accumulate(_aligned(len(table)) for table in tables)]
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
        target = self._buffer("vectors", self._buckets.most_tokens, width, torch.float32)[:tokens]
        self._gpu.write(target, vectors)
        return target

    def _run(
        self,
        places: Sequence[slice],
        vectors: Tensor | None,
        shape: Shape,
        longest: int,
        capturing: bool,
        is_graph: bool,
    ) -> Results:
        batch = Batch.of([self._inputs[place] for place in places], shape, self._capacity)._replace(longest=longest)
        operations = CudaOperations(self._workspace, batch, vectors, capturing)
        logits, shared = self._forward(operations), operations.shared
        if not self.sampler and not self.returns_logits:
            logits = self._gpu.empty(shape.outputs, 0)
        if is_graph:  # which would keep results of its own for good
            logits = self._kept("logits", self._capacity.step_outputs, logits) if len(logits) else logits
            shared = [self._kept("shared", self._buckets.most_tokens, each) for each in shared]
        return logits, operations.captured + shared

    def _sample(self, logits: Tensor, passes: Passes) -> None:
        if self.sampler and len(logits):
            fields = self._inputs[: len(Pick._fields) * _aligned(len(logits))].view(len(Pick._fields), -1)
            self.sampler(logits, picks_of(fields[:, : len(logits)].unbind()), passes)

    def _kept(self, name: str, most_rows: int, rows: Tensor) -> Tensor:
        return self._buffer(name, most_rows, rows.shape[1], rows.dtype)[: len(rows)].copy_(rows)

    def _buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """One for all the graphs. A step runs before it is captured, so this is not made in their memory."""
        if name not in self._buffers:
            self._buffers[name] = self._gpu.empty(rows, width, dtype=dtype)
        return self._buffers[name]


def _aligned(items: int) -> int:
    """Each table starts on 16 bytes, as Triton compiles for."""
    return items + -items % 4
