"""Owns the weights that the native program points into, and makes that program.

A matrix from the cache of packed weights gets no pieces, and the arena's memory comes filled. So all that is made of
pieces must be kept in the arena, and nothing else may write to what the arena gives.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from shardwise import native
from shardwise.backends.cpu.cache import CpuCache, CpuVectors
from shardwise.backends.cpu.program import Lowering
from shardwise.backends.cpu.quantized_panels import QuantizedPanels
from shardwise.backends.cpu.runner import CpuRunner
from shardwise.backends.cpu.state import CpuState
from shardwise.backends.cpu.weight_layout import Arena, pack, padded, unpack
from shardwise.backends.graph import Graph
from shardwise.backends.interface import Capacity, Forward, Matrix
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.host import Core
from shardwise.quantization.codes import Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import STORAGE, Array

if TYPE_CHECKING:
    from shardwise.backends.cpu.tensor_kernels import CpuKernels

# The programs of a group run in turns, as a model and its draft do. With a team each, one would spin against the other.
_teams: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()


class CpuBackend:
    def __init__(
        self,
        dtype: str,
        capacity: Capacity,
        group: ProcessGroup,
        threads: int,
        wait_style: Any,
        arena: Arena,
        members: Sequence[Core] = (),
    ) -> None:
        """`members` has each thread's CPUs and speed, if they differ."""
        self._native = native.module()
        self._dtype, self._capacity = dtype, capacity
        self._instruction_set = native.instruction_set()
        self._group, self._threads, self._wait_style = group, threads, wait_style
        self._arena, self._members = arena, members
        self._borrowed: list[object] = []  # native objects hold bare pointers into these
        self._orders: dict[bytes, Array] = {}
        self._readers: dict[Matrix, Callable[[range], Any]] = {}
        self._dense_panels: dict[Matrix, Array] = {}
        self.weight_bytes = 0
        self.rounds_inputs = dtype != "float32"  # of the quantized matrices that it makes

    def matrix(
        self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None, dtype: str | None = None
    ) -> Matrix:
        dtype = dtype or self._dtype
        panels = pack(self._arena, shape, pieces, dtype)
        self.weight_bytes += shape[0] * shape[1] * STORAGE[dtype].itemsize
        matrix = self._native.Matrix(panels, self._padded(bias), *shape, self._native.DType[dtype])
        self._readers[matrix] = partial(unpack, panels, shape, dtype)
        self._dense_panels[matrix] = panels
        return matrix

    def discard(self, matrix: Matrix) -> None:
        """Frees the memory of a dense matrix that nothing will use again."""
        del self._readers[matrix]
        self._arena.release(self._dense_panels.pop(matrix))

    def quantized_matrix(
        self,
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        bias: Array | None,
    ) -> Matrix:
        panels = QuantizedPanels(self._arena.take, outputs, quant_format, arrangement)
        self.weight_bytes += panels.nbytes
        order = None if arrangement.is_in_order else self._shared(arrangement.order)
        matrix = panels.matrix(pieces, self._padded(bias), order, self.rounds_inputs)
        self._readers[matrix] = panels.read
        return matrix

    def read_rows(self, matrix: Matrix, rows: range) -> Any:
        return self._readers[matrix](rows)

    read_blocks = read_rows

    def cache(self, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> CpuCache | CpuVectors:
        assert vectors == 2 or kv_heads == 1
        blocks = self._capacity.cache_blocks
        cache = CpuCache(blocks, kv_heads, head_dim, dtype) if vectors == 2 else CpuVectors(blocks, head_dim, dtype)
        self._borrowed.append(cache)
        return cache

    def state(self, shape: tuple[int, ...]) -> CpuState:
        self._borrowed.append(state := CpuState(self._capacity.state_slots, shape))
        return state

    def _padded(self, values: Array | None) -> Array | None:
        """A matrix's side array. It lies in the arena, since the cache of packed weights keeps only what does."""
        if values is None:
            return None
        held = self._arena.take(padded(len(values)) * values.itemsize).view(values.dtype)
        if not self._arena.is_filled:
            held[: len(values)] = values
        return held

    def _shared(self, order: Array) -> Array:
        """Matrices with the same order at the same address lay out their inputs only once."""
        return self._orders.setdefault(order.tobytes(), order)

    def prepare(self, forward: Forward) -> CpuRunner:
        self._arena.release_rest()
        lowering = Lowering(Graph(forward), self._capacity)
        return CpuRunner(self._program(), self._team(), lowering, self._capacity.sparsity, owners=(self, forward))

    def for_tensors(self) -> "CpuKernels":
        from shardwise.backends.cpu.tensor_kernels import CpuKernels, share_threads_with_torch  # imports torch

        program = self._program()
        share_threads_with_torch(self._team())
        return CpuKernels(self, program, self._team(), self._capacity)

    def _program(self) -> Any:
        capacity = self._capacity
        return self._native.Program(
            self._instruction_set,
            self._group,
            self._team(),
            capacity.step_tokens,
            capacity.step_outputs,
            capacity.cache_blocks,
            capacity.spread,
        )

    def _team(self) -> Any:
        key = id(self._group), self._threads  # the programs that keep a team alive do so for their group too
        cpus, speeds = [each.cpus for each in self._members], [each.speed for each in self._members]
        return _teams.get(key) or _teams.setdefault(
            key, self._native.Team(self._threads, self._wait_style, cpus, speeds)
        )
