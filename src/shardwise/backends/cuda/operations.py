"""One step's operations. They read the step only from the device, so that a graph of them serves any other.

Rows have the model's dtype, except for sums, which keep the residual stream in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise.backends.cuda import elementwise, matrices
from shardwise.backends.cuda.adapters import Adapters
from shardwise.backends.cuda.attention import NormWeights, PagedAttention
from shardwise.backends.cuda.batch import MOST_PADDING, Batch
from shardwise.backends.cuda.convolution import CausalConvolution
from shardwise.backends.cuda.device import CudaDevice, power_of_two
from shardwise.backends.cuda.experts import Experts, Router
from shardwise.backends.cuda.kernels import rows as kernels
from shardwise.backends.cuda.latent import PagedIndexer, PagedLatentAttention
from shardwise.backends.cuda.recurrence import CudaRecurrence
from shardwise.backends.interface import (
    Activation,
    AdaptedMatrix,
    Attention,
    Convolution,
    GroupNorm,
    Indexer,
    LatentAttention,
    Matrix,
    Mlp,
    Norm,
    Projection,
    Recurrence,
    Routing,
    base_of,
)
from shardwise.distributed.collectives.communicator import Communicator

Made = TypeVar("Made")


@dataclass
class Sum:
    """It is left to a norm that follows, which adds in the same launch."""

    parts: tuple[Tensor, ...]  # two, or once added, one


@dataclass
class Zeros:
    """They cost no launch if they are only added."""

    shape: tuple[int, int]
    device: torch.device


Rows = Tensor | Sum | Zeros


def as_tensor(x: Rows) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Zeros):
        return torch.zeros(x.shape, device=x.device)
    if len(x.parts) == 2:
        x.parts = (x.parts[0].float() + x.parts[1],)
    return x.parts[0]


@dataclass
class Workspace:
    """What lasts from step to step."""

    gpu: CudaDevice
    dtype: torch.dtype
    communicator: Communicator
    sampled: Tensor  # by the last step, for each of its outputs
    _made: dict[int, tuple[object, Any]] = field(default_factory=dict, init=False)

    def once(self, make: Callable[[CudaDevice, Any], Made], part: object) -> Made:
        """A part of the decoder, with its tables on the device. A step always runs once before it is captured."""
        if id(part) not in self._made:
            self._made[id(part)] = part, make(self.gpu, part)
        made: Made = self._made[id(part)][1]
        return made

    @property
    def has_indexer(self) -> bool:
        """Known once a step has run."""
        return any(isinstance(made, PagedIndexer) for _, made in self._made.values())


class CudaOperations:
    def __init__(self, workspace: Workspace, batch: Batch, vectors: Tensor | None, capturing: bool) -> None:
        self._workspace, self._batch, self._vectors, self._capturing = workspace, batch, vectors, capturing
        self._gpu, self._dtype = workspace.gpu, workspace.dtype
        self._has_kept_outputs = False  # the number of rows cannot tell, since they may be padded
        self.captured: list[Tensor] = []
        self.shared: list[Tensor] = []

    def token_ids(self) -> Tensor:
        ids = self._batch.ids.long()
        return torch.where(ids < 0, self._workspace.sampled[(-1 - ids).clamp(min=0)], ids)

    def positions(self) -> Tensor:
        return self._batch.tokens[0].positions[: len(self._batch.ids)].long()

    def embed(self, table: Matrix, first: int, by_position: bool = False, scale: float = 1.0) -> Tensor:
        ids, base = self._batch.tokens[0].positions if by_position else self._batch.ids, base_of(table)
        out = self._gpu.empty(len(ids), base.inputs, dtype=self._dtype)
        matrices.look_up(base, out, ids, self._workspace.sampled, first, float(scale))
        if isinstance(table, AdaptedMatrix) and self._batch.adapted:
            rows = (self.positions() if by_position else self.token_ids()) - first
            self._workspace.once(Adapters, table).change_rows(out, rows, float(scale), self._batch.adapted[0])
        return out

    def given(self, width: int) -> Rows:
        if self._vectors is None:
            return Zeros((len(self._batch.ids), width), self._gpu.device)
        assert self._vectors.shape[1] == width, "the engine checks the width of what it is given"
        return self._vectors

    def linear(self, x: Rows, projection: Projection) -> Tensor:
        if isinstance(projection.matrix, AdaptedMatrix) or isinstance(projection.gate, AdaptedMatrix):
            return self._adapted_linear(as_tensor(x), projection)
        x = as_tensor(x).float() if projection.matrix.weight.items.dtype == torch.float32 else self._narrow(x)
        if not projection.gives_float32 or not len(x) or x.dtype == torch.float32:
            return matrices.project(self._gpu, x, projection)
        out = self._gpu.empty(len(x), projection.matrix.outputs, dtype=torch.float32)
        matrices.multiply(self._gpu, x, out, projection, len(x))
        return out

    def linears(self, x: Rows, projections: Sequence[Projection]) -> Tensor:
        first, *others = projections
        if others and all(self._joins_in_a_launch(as_tensor(x), each) for each in projections):
            beside = [base_of(each.matrix) for each in others]
            return matrices.project(self._gpu, self._narrow(x), Projection(base_of(first.matrix)), beside)
        return reduce(self.join, (self.linear(x, each) for each in projections))

    def _joins_in_a_launch(self, x: Tensor, projection: Projection) -> bool:
        matrix = base_of(projection.matrix)
        is_plain = not (projection.activation or projection.gives_float32 or self._batch.adapted)
        return is_plain and matrix.kind != "dense" and matrices.is_in_one_launch(self._gpu, self._dtype, len(x), matrix)

    def _adapted_linear(self, x: Tensor, projection: Projection) -> Tensor:
        if not self._batch.adapted or not len(x):
            return self.linear(x, replace(projection, matrix=base_of(projection.matrix), gate=base_of(projection.gate)))
        wanted = self._batch.wanted
        tiles = self._batch.adapted[self._has_kept_outputs and wanted is not None and len(x) == len(wanted)]

        def product(matrix: Matrix) -> Tensor:
            out = self.linear(x, Projection(base_of(matrix), gives_float32=projection.gives_float32))
            if isinstance(matrix, AdaptedMatrix) and out.numel():
                self._workspace.once(Adapters, matrix).change_product(out, x, tiles)
            return out

        out, activation = product(projection.matrix), projection.activation
        gate = None if projection.gate is None else product(projection.gate)
        if activation and out.numel():
            matrices.finish(out, out[None], None if gate is None else gate[None], activation)
        return out

    def experts(self, x: Rows, router_logits: Tensor, experts: Sequence[Mlp], routing: Routing) -> Tensor:
        router = self._workspace.once(Router, routing)
        return self._workspace.once(Experts, experts)(self._narrow(x), as_tensor(router_logits), router)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        batch = self._batch_of_outputs if self._has_kept_outputs and not attention.stores else self._batch
        attend = self._workspace.once(PagedAttention, attention)
        return self._cleared(attend(qkv, batch, self._workspace.communicator), batch)

    def convolve(self, x: Rows, convolution: Convolution) -> Tensor:
        return self._workspace.once(CausalConvolution, convolution)(self._narrow(x), self._batch)

    def attend_latent(
        self, queries: Tensor, latent: Tensor, key: Tensor, attention: LatentAttention, selection: Tensor | None = None
    ) -> Tensor:
        attend = self._workspace.once(PagedLatentAttention, attention)
        queries, latent, key = map(self._narrow, (queries, latent, key))
        mixed = attend(queries, latent, key, selection, self._batch, self._workspace.communicator)
        return self._cleared(mixed, self._batch)

    def select(self, queries: Tensor, key: Tensor, weights: Tensor, indexer: Indexer) -> Tensor:
        select = self._workspace.once(PagedIndexer, indexer)
        return select(queries, key, weights, self._batch, self._workspace.communicator)

    def recur(self, qkv: Rows, steps: Rows, recurrence: Recurrence) -> Tensor:
        return self._workspace.once(CudaRecurrence, recurrence)(self._narrow(qkv), as_tensor(steps), self._batch)

    def norm(self, x: Rows, norm: Norm) -> Tensor:
        a, b, *_ = (*x.parts, None) if isinstance(x, Sum) else (as_tensor(x), None)
        assert a is not None
        weights, out = self._workspace.once(NormWeights.of, norm), torch.empty_like(a, dtype=self._dtype)
        total, width = None if b is None else torch.empty_like(a, dtype=torch.float32), power_of_two(a.shape[1])
        if len(a):
            warps = min(16, max(1, width // 256))
            kernels.add_norm[(len(a),)](a, b, total, out, weights, a.shape[1], norm.centered, width, num_warps=warps)
        if isinstance(x, Sum) and total is not None:
            x.parts = (total,)
        return out

    def group_norm(self, x: Rows, norm: GroupNorm) -> Tensor:
        return self._workspace.once(elementwise.GroupedNorm, norm)(as_tensor(x), self._workspace.communicator)

    def add(self, a: Rows, b: Rows) -> Rows:
        if isinstance(a, Zeros) or isinstance(b, Zeros):
            return b if isinstance(a, Zeros) else a
        return Sum((as_tensor(a), as_tensor(b)))

    def scale(self, x: Rows, factor: float) -> Tensor:
        return as_tensor(x).float() * factor

    def multiply(self, x: Rows, gate: Rows, activation: Activation | None = None) -> Tensor:
        return elementwise.multiply(as_tensor(x), as_tensor(gate), activation or Activation("linear"))

    def columns(self, x: Rows, kept: range) -> Rows:
        if isinstance(x, Zeros):
            return Zeros((x.shape[0], len(kept)), self._gpu.device)
        return as_tensor(x)[:, kept.start : kept.stop].clone(memory_format=torch.contiguous_format)

    def join(self, a: Rows, b: Rows) -> Tensor:
        return torch.cat([as_tensor(a), as_tensor(b)], -1)

    def reduce(self, partial: Rows) -> Tensor:
        partial = self._narrow(partial)
        return self._workspace.communicator.all_reduce(partial) if len(partial) else partial

    def keep_outputs(self, x: Rows) -> Rows:
        self._has_kept_outputs = True
        return self._outputs_of(x)

    def capture(self, x: Rows) -> None:
        if self._capturing:
            x = as_tensor(x)
            self.captured.append(as_tensor(self._outputs_of(x) if len(x) == len(self._batch.ids) else x).clone())

    def share(self, x: Rows) -> None:
        self.shared.append(as_tensor(x).to(torch.float32, copy=True))

    @cached_property
    def _batch_of_outputs(self) -> Batch:
        return self._batch.of_outputs()

    @cached_property
    def _is_idle(self) -> Tensor:
        return self._batch.tokens[0].slots[-MOST_PADDING:, None] < 0

    def _cleared(self, mixed: Tensor, batch: Batch) -> Tensor:
        """Attention leaves the rows of idle tokens unwritten."""
        if batch.has_idle_tokens:
            mixed[-MOST_PADDING:].masked_fill_(self._is_idle, 0)
        return mixed

    def _outputs_of(self, x: Rows) -> Rows:
        return x if self._batch.wanted is None else as_tensor(x).index_select(0, self._batch.wanted)

    def _narrow(self, x: Rows) -> Tensor:
        return as_tensor(x).to(self._dtype)
