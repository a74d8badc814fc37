"""Owns the memory that the native program points into, and runs a step in one call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shardwise import native
from shardwise.backends.cpu.packing import Arena, pack, padded
from shardwise.backends.cpu.recorder import Recorder
from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk, Matrix, Operations, Rows, StepRunner
from shardwise.checkpoint.dtypes import STORAGE, Array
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
        self.weight_bytes = 0

    def matrix(self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None) -> Matrix:
        panels = pack(self._arena, shape, pieces, self._dtype)
        self.weight_bytes += shape[0] * shape[1] * STORAGE[self._dtype].itemsize
        if bias is not None:
            bias = np.pad(bias, (0, padded(len(bias)) - len(bias)))
            self._borrowed.append(bias)
        return self._native.Matrix(panels, bias, *shape, self._native.DType[self._dtype])

    def cache(self, kv_heads: int, head_dim: int) -> Array:
        items = self._capacity.cache_blocks * kv_heads * 2 * BLOCK_TOKENS * padded(head_dim)
        # Small pages, so that only the blocks in use take memory.
        memory = system.private_memory(items * STORAGE[self._dtype].itemsize, huge_pages=False)
        return np.frombuffer(memory, np.uint8)

    def prepare(self, forward: Callable[[Operations], Rows]) -> StepRunner:
        self._arena.release_rest()
        capacity = self._capacity
        self._program = self._native.Program(
            *self._team, capacity.step_tokens, capacity.step_outputs, capacity.cache_blocks
        )
        recorder = Recorder(self._dtype)
        result = forward(recorder)
        buffers = recorder.emit(self._program, capacity)
        self._borrowed += [forward, buffers]
        logits = buffers[result].reshape(capacity.step_outputs, padded(result.width))[:, : result.width]

        def run(chunks: Sequence[Chunk], capturing: bool) -> tuple[Array, list[Array]]:
            fields = [chunk[:-1] for chunk in chunks]  # the kernels need no request
            captured = zip(self._program.run(fields, capturing), recorder.captures, strict=False)
            states = [np.array(values, np.float32).reshape(-1, value.width) for values, value in captured]
            return logits[: sum(chunk.outputs for chunk in chunks)], states

        return run
