"""The two sides of a trial. Asked for the same things in the same order, they make the same random values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend
from shardwise.backends.interface import Cache, LowRank, Matrix, MatrixChange, Mlp, Projection, Routing, State
from shardwise.tensors.dtypes import Array, convert

IDS = 32  # each token's inputs are the rows that its id picks from a table
_SAMPLED_RUNS, _RUN_ROWS = 4, 64
Terms = Sequence[tuple[Array, Array, int]]  # the fields of each LowRank
Stack = tuple[Sequence[Matrix], list[int]]  # with some places in it


class Side(ABC):
    def __init__(self, model: RecordingBackend, backend: Any, device: torch.device, dtype: str) -> None:
        self.model, self.backend, self.kernels = model, backend, backend.for_tensors()
        self.device, self._dtype, self.random = device, dtype, np.random.default_rng(0)

    @abstractmethod
    def matrix(self, matrix: Matrix, rows: Sequence[range]) -> Matrix:
        """Of one that the model holds. The twin has only these rows."""

    @abstractmethod
    def kept_columns(self, rows: Sequence[range]) -> Tensor | None:
        """Of a product with such a matrix, those that are compared."""

    @abstractmethod
    def change(self, terms: Terms, vectors: Sequence[Array | None], kept: Array) -> MatrixChange:
        """From the values of its fields. The twin has only the `kept` outputs."""

    @abstractmethod
    def experts(self, mlps: Sequence[Mlp], routing: Routing) -> Callable[[Any, Tensor, Tensor], Tensor]:
        """`Operations.experts`, for a list that has the same few many times."""

    @abstractmethod
    def stack(self, stack: Sequence[Matrix], used: list[int], rows: Sequence[range]) -> Stack:
        """With the places of the `used` matrices in it. The twin has only those."""

    def whole(self, projection: Projection) -> Projection:
        return self.projection(projection, [range(projection.matrix.outputs)])

    def projection(self, projection: Projection, rows: Sequence[range]) -> Projection:
        gate = None if projection.gate is None else self.matrix(projection.gate, rows)
        return replace(projection, matrix=self.matrix(projection.matrix, rows), gate=gate)

    def table(self, values: Array, in_float32: bool = False) -> Tensor:
        """Both sides get values that the model's dtype holds exactly."""
        rounded = torch.from_numpy(values).to(getattr(torch, self.model.model_dtype))
        return rounded.to(self.device, torch.float32 if in_float32 else getattr(torch, self._dtype))

    def normal(self, width: int, scale: float = 1.0, in_float32: bool = False) -> Tensor:
        return self.table(self.random.standard_normal((IDS, width), np.float32) * scale, in_float32)

    def positive(self, width: int, in_float32: bool = False) -> Tensor:
        return self.table(self.random.uniform(0.5, 1.5, (IDS, width)), in_float32)

    def inputs_for(self, matrix: Matrix, in_float32: bool = False) -> Tensor:
        """Such that the products lie around 1, where no dtype overflows and no activation is flat."""
        values, _ = self.model.plain(matrix, sampled_rows(matrix))
        length = np.sqrt(np.square(values, dtype=np.float64).sum() / max(1, len(values)))
        return self.normal(matrix.inputs, float(np.clip(1 / length, 1 / 256, 16)) if length > 0 else 1, in_float32)

    def random_values(self, like: Matrix) -> Array:
        return self.random.standard_normal((like.outputs, like.inputs), np.float32) / np.float32(like.inputs**0.5)

    def dense(self, values: Array) -> Matrix:
        return self.backend.matrix(values.shape, [convert(convert(values, self.model.model_dtype), self._dtype)], None)

    def with_mild_vectors(self, part: Any) -> Any:
        """A model's own may be so large or so small that rounding would look like a fault."""
        if isinstance(part, np.ndarray):
            return self.random.random(part.shape, np.float32) + np.float32(0.5)
        if is_dataclass(part) and not isinstance(part, type):
            own = {each.name: getattr(part, each.name) for each in fields(part) if each.init}
            return replace(part, **{name: self.with_mild_vectors(value) for name, value in own.items()})
        return part

    def cache(self, like: Cache) -> Cache:
        return self.backend.cache(like.kv_heads, like.head_dim, like.dtype, like.vector_count)

    def state(self, like: State) -> State:
        return self.backend.state(like.shape)


class OnDevice(Side):
    """It multiplies by the model's own matrices, so it takes little memory, and compiles what the model needs."""

    def matrix(self, matrix: Matrix, rows: Sequence[range]) -> Matrix:
        return matrix

    def kept_columns(self, rows: Sequence[range]) -> Tensor:
        return torch.tensor([row for run in rows for row in run], dtype=torch.int64, device=self.device)

    def change(self, terms: Terms, vectors: Sequence[Array | None], kept: Array) -> MatrixChange:
        return MatrixChange(tuple(LowRank(self.dense(a), self.dense(b), first) for a, b, first in terms), *vectors)

    def experts(self, mlps: Sequence[Mlp], routing: Routing) -> Callable[[Any, Tensor, Tensor], Tensor]:
        return lambda ops, x, logits: ops.experts(x, logits, mlps, routing)

    def stack(self, stack: Sequence[Matrix], used: list[int], rows: Sequence[range]) -> Stack:
        return stack, used


class Twin(Side):
    """The reference backend, in float32 on the CPU."""

    def matrix(self, matrix: Matrix, rows: Sequence[range]) -> Matrix:
        values, bias = self.model.plain(matrix, rows)
        return self.backend.matrix(values.shape, [values], bias)

    def kept_columns(self, rows: Sequence[range]) -> None:
        return None

    def change(self, terms: Terms, vectors: Sequence[Array | None], kept: Array) -> MatrixChange:
        own = []
        for a, b, first in terms:
            is_changed = (kept >= first) & (kept < first + len(b))
            own.append(
                LowRank(self.dense(a), self.dense(b.take(kept - first, 0, mode="clip") * is_changed[:, None]), 0)
            )
        return MatrixChange(tuple(own), *(None if each is None else each[kept] for each in vectors))

    def experts(self, mlps: Sequence[Mlp], routing: Routing) -> Callable[[Any, Tensor, Tensor], Tensor]:
        """The backend might copy each one. So it only routes, to experts that each give a 1 in their own column."""
        units = np.eye(len(mlps), dtype=np.float32)
        markers = [Mlp(Projection(self.dense(units[:1])), Projection(self.dense(each[:, None]))) for each in units]
        held = {id(mlp): mlp for mlp in mlps if mlp.up.matrix.outputs}

        def run(ops: Any, x: Tensor, logits: Tensor) -> Tensor:
            weights, out = ops.experts(torch.ones_like(logits), logits, markers, routing), torch.zeros_like(x)
            for mlp in held.values():
                own = weights[:, [each is mlp for each in mlps]]
                rows, weight = own.nonzero()[:, 0], own[own != 0][:, None]
                before, after = (weight, 1) if routing.weighs_inputs else (1, weight)
                out.index_add_(0, rows, ops.linear(ops.linear(x[rows] * before, mlp.up), mlp.down) * after)
            return out

        return run

    def stack(self, stack: Sequence[Matrix], used: list[int], rows: Sequence[range]) -> Stack:
        return [self.matrix(stack[place], rows) for place in used], list(range(len(used)))


def sampled_rows(matrix: Matrix) -> list[range]:
    """They include the first and the last."""
    if matrix.outputs <= _SAMPLED_RUNS * _RUN_ROWS:
        return [range(matrix.outputs)]
    starts = ((matrix.outputs - _RUN_ROWS) * run // (_SAMPLED_RUNS - 1) for run in range(_SAMPLED_RUNS))
    return [range(start, start + _RUN_ROWS) for start in starts]
