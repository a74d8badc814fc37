"""Copying cache blocks before a step. Beams do so in every step, so the layers' launches make one graph."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from shardwise.backends.cuda.attention import CudaCache
from shardwise.backends.cuda.device import Capture, CudaDevice, power_of_two
from shardwise.backends.cuda.kernels import pages as kernels
from shardwise.backends.interface import BLOCK_TOKENS, Chunk

_MOST_COPIES = 256  # in one launch


class BlockCopier:
    def __init__(self, gpu: CudaDevice, caches: Sequence[CudaCache], capture: Capture | None) -> None:
        self._gpu, self._capture = gpu, capture
        parts = (part for cache in caches for part in (cache.pages.items, cache.pages.scales))
        self._parts = [part for part in parts if part is not None and part.numel()]
        self._copies = gpu.empty(1 + 2 * _MOST_COPIES, dtype=torch.int32)
        self._replay: Callable[[], None] | None = None

    def __call__(self, chunks: Sequence[Chunk]) -> None:
        for copies in _rounds(chunks) if self._parts else ():
            table = np.array([len(copies), *copies.values(), *copies], np.int32)
            self._gpu.write(self._copies[: len(table)], table)
            (self._replay or self._launch)()
            if self._capture and not self._replay:
                self._replay = self._capture(self._launch)

    def _launch(self) -> None:
        for part in self._parts:  # [KV heads, keys and values, slots, ...]
            size = BLOCK_TOKENS * part.stride(2)
            grid = (part.shape[0] * part.shape[1], min(16, self._gpu.processors))
            kernels.copy_blocks[grid](part, self._copies, part.shape[2] // BLOCK_TOKENS, size, power_of_two(size))


def _rounds(chunks: Sequence[Chunk]) -> Iterator[dict[int, int]]:
    """Sources by target. The copies of a round may run in any order. There is usually one."""
    copies, sources = dict[int, int](), set[int]()
    for chunk in chunks:
        for source, target in chunk.copies:
            if source in copies or target in copies or target in sources or len(copies) == _MOST_COPIES:
                yield copies
                copies, sources = {}, set()
            copies[target] = source
            sources.add(source)
    if copies:
        yield copies
