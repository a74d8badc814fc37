"""Runs a step of a native program in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise import native
from shardwise.backends.cpu.program import Lowering
from shardwise.backends.interface import Chunk
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import LogitScanner, Pick
from shardwise.backends.sparsity import Sparsity
from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import Array


class TeamRunner(ModelRunner):
    """The threads that compute its logits also scan them."""

    def __init__(self, team: Any) -> None:
        self.team = team

    def scanner(self, vocab_range: range) -> LogitScanner:
        kind = native.module().LogitScanner
        scanner: LogitScanner = kind(native.instruction_set(), self.team, vocab_range.start, len(vocab_range))
        return scanner


class CpuRunner(TeamRunner):
    def __init__(self, program: Any, team: Any, lowering: Lowering, sparsity: Sparsity | None, owners: object) -> None:
        super().__init__(team)
        lowering.emit(program)
        self._program, self._lowering, self._sparsity = program, lowering, sparsity
        self._logits = lowering.rows_of(lowering.logits)
        self._given = lowering.rows_of(lowering.given) if lowering.given else None
        self._shared = lowering.rows_of(lowering.shared) if lowering.shared else None
        self._owners = owners  # of the memory that the program points into
        self._filled: list[Array] = []  # the given rows that are not zeros

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        self._give_vectors(chunks)
        captures = self._program.run(*native_step(chunks, self._sparsity), capturing)
        captured = zip(captures, self._lowering.capture_widths, strict=False)
        states = [np.array(values, np.float32).reshape(-1, width) for values, width in captured]
        if self._shared is not None:
            states.append(self._shared[: sum(len(chunk.tokens) for chunk in chunks)].copy())
        return Logits(self._logits[: sum(chunk.outputs for chunk in chunks)], states)

    def _give_vectors(self, chunks: Sequence[Chunk]) -> None:
        while self._filled:
            self._filled.pop().fill(0)
        row = 0
        for chunk in chunks:
            if chunk.vectors is not None:
                if self._given is None:
                    raise ShardwiseError("A chunk has vectors, but this model reads none. Give it token ids instead.")
                self._filled.append(self._given[row : row + len(chunk.tokens)])
                self._filled[-1][:] = chunk.vectors
            row += len(chunk.tokens)


def native_step(chunks: Sequence[Chunk], sparsity: Sparsity | None) -> tuple[list[tuple[Any, ...]], Array | None]:
    """The chunks' fields and their tokens' spans, as a program takes them."""
    fields = [
        (*c[:5], c.parents, c.copies, coordinates, c.shift, c.images, c.segments, c.adapter)
        for c in chunks
        for coordinates in [() if c.coordinates is None else c.coordinates.tolist()]
    ]
    return fields, sparsity.spans([each for chunk in chunks for each in chunk.positions()]) if sparsity else None
