"""Reading one rank's shards of linears and norms into a backend, and remembering where each went."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import cast

import numpy as np

from shardwise.backends.interface import Activation, Backend, Capacity, Matrix, Norm, Rows, base_of
from shardwise.models.adapter_loader import AdapterLoader, Part
from shardwise.models.cache_transfer import HeldCache
from shardwise.models.held_weights import HeldMatrix, HeldVector, Placing, Question
from shardwise.models.state_transfer import HeldState
from shardwise.models.weight_specs import ActivationSpec, LinearSpec, NormSpec
from shardwise.quantization.codes import Blocks
from shardwise.quantization.tensors import Arrangement, QuantizedTensor
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.sharding.tensor_plan import TensorPlan
from shardwise.tensors.dtypes import STORAGE, Array, convert
from shardwise.tensors.gather import Patch
from shardwise.tensors.piece_readers import Piece, PieceReader, read_in_turn
from shardwise.tensors.sources import TensorSource, row_runs


@dataclass
class Handover:
    """Rows that a layer leaves for later ones, anew in each forward."""

    rows: Rows = None


@dataclass
class WeightLoader:
    planned: Mapping[str, TensorPlan]
    rank: int
    tensors: Mapping[str, TensorSource]
    dtype: str
    kv_dtype: str
    backend: Backend
    on_read: Callable[[int], None]  # takes a count of parameters
    capacity: Capacity
    shares_routes: bool  # as in DecoderJob
    read: PieceReader = read_in_turn  # every value of a matrix comes through it, and a cached one has none
    adapters: AdapterLoader | None = None
    caches: dict[int, HeldCache] = field(default_factory=dict)  # by layer
    states: dict[int, dict[str, HeldState]] = field(default_factory=dict)  # by layer and name
    handovers: dict[int, Handover] = field(default_factory=dict)  # by the layer that fills it
    _vectors: dict[str, Array] = field(default_factory=dict)
    _arrangements: dict[LinearSpec, Arrangement] = field(default_factory=dict)  # of the matrices being read
    _selections: dict[int, tuple[Ranges, ...]] = field(default_factory=dict)  # by plan, which experts share
    _held: dict[str, list[HeldMatrix | HeldVector]] = field(default_factory=dict)

    @property
    def weight_bytes(self) -> int:
        return self.backend.weight_bytes + sum(vector.nbytes for vector in self._vectors.values())

    def read_back(self, question: Question) -> list[Patch]:
        held = self._held.get(question.name, ())  # or another stage has it
        return [patch for each in held for patch in each.patches(question.plane, question.rows)]

    def matrix(self, *linears: LinearSpec, bias_scale: float = 1.0, dtype: str | None = None) -> Matrix:
        """The linears' rows, one after the other."""
        matrix = self._base_matrix(linears, bias_scale, dtype)
        if self.adapters is None:
            return matrix
        biases = [bias if each.bias and len(bias := self.vector(each.bias)) else None for each in linears]
        parts = [Part(each.weight, *self._selection(each), bias) for each, bias in zip(linears, biases, strict=True)]
        return self.adapters.linear(matrix, parts, dtype or self.dtype, bias_scale)

    def table(self, name: str, tied: Matrix | None = None) -> Matrix:
        """For `embed`. An adapter may change a tied table in only one of its uses."""
        matrix = self._base_matrix([LinearSpec(name)]) if tied is None else base_of(tied)
        rows, _ = self._selection(LinearSpec(name))
        return self.adapters.table(matrix, name, rows, self.dtype) if self.adapters else matrix

    def _base_matrix(self, linears: Sequence[LinearSpec], bias_scale: float = 1.0, dtype: str | None = None) -> Matrix:
        outputs = sum(total_length(self._selection(each)[0]) for each in linears)
        columns = self._selection(linears[0])[1]
        biases = [self.vector(each.bias) for each in linears if each.bias]
        bias = np.concatenate(biases) * bias_scale if any(map(len, biases)) else None
        if isinstance(first := self.tensors[linears[0].weight], QuantizedTensor):
            blocks = self.read(piece for each in linears for piece in self._blocks(each))
            matrix = self.backend.quantized_matrix(
                outputs, first.quant_format, self._arrangement(linears[0]), blocks, bias
            )
        else:
            pieces = self.read(piece for each in linears for piece in self._pieces(each, dtype or self.dtype))
            matrix = self.backend.matrix((outputs, total_length(columns)), pieces, bias, dtype)
        self._remember(matrix, linears)
        return matrix

    def unrounded_matrix(self, linear: LinearSpec) -> Matrix:
        """A small one. It is held in float32 if the model's dtype cannot hold its values."""
        source = self.tensors[linear.weight]
        if isinstance(source, QuantizedTensor):
            return self.matrix(linear)
        values = convert(source.read(self.planned[linear.weight].selection(self.rank)), "float32")
        is_exact = np.array_equal(convert(convert(values, self.dtype), "float32"), values)
        return self.matrix(linear, dtype=None if is_exact else "float32")

    def fused_matrices(self, linears: Sequence[LinearSpec]) -> list[Matrix]:
        """Of linears with one input: a single matrix, unless they are quantized in different ways."""
        return [self.matrix(*alike) for _, alike in groupby(linears, self._layout)]

    def vector(self, name: str, rounds: bool = True) -> Array:
        """Held as float32, after rounding to the model's dtype unless transformers keeps it in float32."""
        if name not in self._vectors:
            selection = self.planned[name].selection(self.rank)
            values = self.tensors[name].read(selection).reshape(-1)
            self.on_read(values.size)
            self._vectors[name] = convert(convert(values, self.dtype) if rounds else values, "float32")
            rows, width = selection[0] if selection else (range(1),), math.prod(self.planned[name].shape[1:])
            self._held[name] = [HeldVector(self._vectors[name], rows, width)]
        return self._vectors[name]

    def zeros(self, linear: LinearSpec) -> Matrix:
        """In the place of a replicated weight, which is not read."""
        outputs, inputs = self.planned[linear.weight].shape
        self.on_read(outputs * inputs)
        if self.adapters:
            self.adapters.seen.add(linear.weight)
        pieces = self.read([partial(np.zeros, (outputs, inputs), STORAGE[self.dtype])])
        return self.backend.matrix((outputs, inputs), pieces, None)

    def activation(self, spec: ActivationSpec) -> Activation:
        learned = tuple(self.vector(name).item() for name, _ in spec.learned)
        return replace(spec.fixed, parameters=learned) if learned else spec.fixed

    def norm(self, norm: NormSpec) -> Norm:
        weight, bias = (self.vector(name) if name else None for name in (norm.weight, norm.bias))
        if weight is not None and norm.weight_offset:
            weight = weight + norm.weight_offset
        return Norm(weight, bias, norm.epsilon, norm.centered)

    def _layout(self, linear: LinearSpec) -> object:
        """Linears with the same one can be one matrix."""
        source = self.tensors[linear.weight]
        if not isinstance(source, QuantizedTensor):
            return None
        return source.quant_format, source.input_scales_key, self._arrangement(linear).order.tobytes()

    def _arrangement(self, linear: LinearSpec) -> Arrangement:
        if linear not in self._arrangements:
            source = cast(QuantizedTensor, self.tensors[linear.weight])
            self._arrangements[linear] = source.arrange(self._selection(linear)[1])
        return self._arrangements[linear]

    def _remember(self, matrix: Matrix, linears: Sequence[LinearSpec]) -> None:
        first_row = 0
        for linear in linears:
            rows, [columns] = self._selection(linear)
            source, placing = self.tensors[linear.weight], None
            if isinstance(source, QuantizedTensor):
                placing = Placing.of(source.quant_format, self._arrangement(linear))
                del self._arrangements[linear]
            held = HeldMatrix(self.backend, matrix, first_row, rows, columns, placing)
            self._held.setdefault(linear.weight, []).append(held)
            first_row += total_length(rows)

    def _selection(self, linear: LinearSpec) -> tuple[Ranges, Ranges]:
        """Its outputs and its inputs."""
        if id(planned := self.planned[linear.weight]) not in self._selections:
            self._selections[id(planned)] = planned.selection(self.rank)
        rows, columns = self._selections[id(planned)][:: -1 if linear.transposed else 1]
        return rows if linear.half is None else (rows[linear.half],), (linear.inputs,) if linear.inputs else columns

    def _pieces(self, linear: LinearSpec, dtype: str) -> Iterator[Callable[[], Array]]:
        source, (rows, columns) = self.tensors[linear.weight], self._selection(linear)

        def read(own: Ranges) -> Array:
            return convert(source.read([columns, own]).T if linear.transposed else source.read([own, columns]), dtype)

        return self._counted(read, linear, row_runs(rows, total_length(columns), source))

    def _blocks(self, linear: LinearSpec) -> Iterator[Callable[[], Blocks]]:
        source, arrangement = cast(QuantizedTensor, self.tensors[linear.weight]), self._arrangement(linear)
        runs = source.runs(self._selection(linear)[0], arrangement)
        return self._counted(lambda own: source.read_blocks(own, arrangement), linear, runs)

    def _counted(
        self, read: Callable[[Ranges], Piece], linear: LinearSpec, runs: Iterator[range]
    ) -> Iterator[Callable[[], Piece]]:
        """What reads each piece. A transposed weight is read whole."""
        rows, columns = self._selection(linear)
        for own in [rows] if linear.transposed else zip(runs):
            self.on_read(total_length(own) * total_length(columns))
            yield partial(read, own)
