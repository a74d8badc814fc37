"""Owns the memory that the native program points into, and runs a step in one call."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwise import native
from shardwise.backends.cpu.packing import Arena, cache_bytes_per_token, pack, padded, unpack, unpack_blocks
from shardwise.backends.cpu.recorder import Recorder, Value
from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk, Matrix, Operations, Rows, StepRunner
from shardwise.checkpoint.dtypes import STORAGE, Array
from shardwise.checkpoint.quantized.codes import Blocks, Coding
from shardwise.checkpoint.quantized.tensors import Arrangement
from shardwise.collectives.group import Group
from shardwise.ranks import system


class CpuBackend:
    def __init__(
        self, dtype: str, capacity: Capacity, group: Group, threads: int, wait_style: Any, arena: Arena
    ) -> None:
        self._native = native.module()
        self._dtype, self._capacity = dtype, capacity
        self._team = (native.instruction_set(), group, threads, wait_style)
        self._arena = arena
        self._borrowed: list[object] = []  # native objects hold bare pointers into these
        self._caches: list[Array] = []  # by layer: [blocks, bytes]
        self._orders: dict[bytes, Array] = {}
        self._readers: dict[Matrix, Callable[[range], Any]] = {}
        self.weight_bytes = 0

    def matrix(self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None) -> Matrix:
        panels = pack(self._arena, shape, pieces, self._dtype)
        self.weight_bytes += shape[0] * shape[1] * STORAGE[self._dtype].itemsize
        matrix = self._native.Matrix(panels, self._padded(bias), *shape, self._native.DType[self._dtype])
        self._readers[matrix] = partial(unpack, panels, shape, self._dtype)
        return matrix

    def quantized_matrix(
        self, outputs: int, coding: Coding, arrangement: Arrangement, pieces: Iterable[Blocks], bias: Array | None
    ) -> Matrix:
        row_bytes = len(arrangement.groups) * coding.block_bytes
        self.weight_bytes += outputs * row_bytes
        panels = self._arena.take(padded(outputs) * row_bytes)
        matrix = self._native.Matrix.quantized(
            panels,
            self._padded(bias),
            outputs,
            len(arrangement.columns),
            self._native.DType[coding.kind],
            self._native.DType[coding.scale_dtype],
            coding.has_zeros,
            rounds_inputs=self._dtype != "float32",
            order=None if arrangement.is_in_order else self._shared(arrangement.order),
        )
        row = 0
        for codes, scales, zeros in pieces if row_bytes else ():
            self._native.pack_blocks(codes, np.ascontiguousarray(scales).view(np.uint8), zeros, row, matrix)
            row += len(codes)
        self._readers[matrix] = partial(unpack_blocks, panels, outputs, coding)
        return matrix

    def read_rows(self, matrix: Matrix, rows: range) -> Any:
        return self._readers[matrix](rows)

    read_blocks = read_rows

    def cache(self, kv_heads: int, head_dim: int, dtype: str) -> tuple[Array, Any]:
        size = self._capacity.cache_blocks * BLOCK_TOKENS * cache_bytes_per_token(kv_heads, head_dim, dtype)
        # Small pages, so that only the blocks in use take memory.
        memory = np.frombuffer(system.private_memory(size, huge_pages=False), np.uint8)
        self._caches.append(memory[:size].reshape(self._capacity.cache_blocks, -1))
        return memory, self._native.DType[dtype]

    def _padded(self, bias: Array | None) -> Array | None:
        if bias is not None:
            bias = np.pad(bias, (0, padded(len(bias)) - len(bias)))
            self._borrowed.append(bias)
        return bias

    def _shared(self, order: Array) -> Array:
        """Matrices with the same order at the same address lay out their inputs only once."""
        return self._orders.setdefault(order.tobytes(), order)

    def prepare(self, forward: Callable[[Operations], Rows]) -> StepRunner:
        self._arena.release_rest()
        capacity = self._capacity
        self._program = self._native.Program(
            *self._team, capacity.step_tokens, capacity.step_outputs, capacity.cache_blocks
        )
        recorder = Recorder()
        result = forward(recorder)
        buffers = recorder.emit(self._program, capacity)
        self._borrowed += [forward, buffers]

        def rows_of(value: Value) -> Array:
            return buffers[value].reshape(-1, padded(value.width))[:, : value.width]

        logits, shared = rows_of(result), [rows_of(recorder.shared)] if recorder.shared else []
        inputs = rows_of(recorder.inputs) if recorder.inputs else np.empty(0)
        written: list[slice] = []

        def run(chunks: Sequence[Chunk], capturing: bool) -> tuple[Array, list[Array]]:
            while written:
                inputs[written.pop()] = 0
            tokens = 0
            for chunk in chunks:
                if chunk.vectors is not None:
                    written.append(slice(tokens, tokens + len(chunk.tokens)))
                    inputs[written[-1]] = chunk.vectors
                if chunk.copied is not None:
                    for cache in self._caches:
                        cache[chunk.blocks[chunk.start // BLOCK_TOKENS]] = cache[chunk.copied]
                tokens += len(chunk.tokens)
            captured = zip(
                self._program.run([chunk[:5] for chunk in chunks], capturing), recorder.captures, strict=False
            )
            states = [np.array(values, np.float32).reshape(-1, value.width) for values, value in captured]
            return logits[: sum(chunk.outputs for chunk in chunks)], states + [each[:tokens].copy() for each in shared]

        return run
