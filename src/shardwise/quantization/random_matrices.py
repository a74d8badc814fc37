"""Quantizing large random matrices quickly. Their rows are stretches of a pool, so only the pool is rounded."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardwise.quantization.codes import BLOCK, Blocks
from shardwise.quantization.rounding import quantize
from shardwise.quantization.tensors import Arrangement, RoundedTensor
from shardwise.sharding.ranges import Ranges, scaled
from shardwise.tensors.dtypes import Array
from shardwise.tensors.seeded import RandomTensor, stretches_of
from shardwise.tensors.sources import row_runs

_LEAST_ITEMS = 1 << 19  # smaller ones are rounded as any other matrix, since rounding a pool would take longer


def rounded_from_pools(matrices: Mapping[str, RoundedTensor]) -> dict[str, RoundedTensor]:
    """To stand for those that are random and large."""
    pools: dict[tuple[int, str], Blocks] = {}
    found: dict[str, RoundedTensor] = {}
    for name, each in matrices.items():
        source, (outputs, inputs) = each.source, each.shape
        if isinstance(source, RandomTensor) and outputs * inputs >= _LEAST_ITEMS and not inputs % BLOCK:
            if (key := (id(source.pool), each.quant_format.kind)) not in pools:
                pools[key] = _at_each_shift(source.pool, each.quant_format.kind)
            found[name] = _RoundedRandom(each, pools[key])
    return found


def _at_each_shift(pool: Array, kind: str) -> Blocks:
    """Row i has the blocks that start at items i, i + 32, and so on."""
    rows = [quantize(np.roll(pool, -shift)[None], kind) for shift in range(BLOCK)]
    return Blocks(np.concatenate([each.codes for each in rows]), np.concatenate([each.scales for each in rows]), None)


class _RoundedRandom(RoundedTensor):
    """Its inputs are alike, so any input scales are 1."""

    source: RandomTensor

    def __init__(self, rounded: RoundedTensor, pool: Blocks) -> None:
        """It keeps the object of the input scales, since that decides which matrices are fused."""
        super().__init__(rounded.source, rounded.quant_format.kind, rounded._input_scales)
        self._pool = pool

    def runs(self, rows: Ranges, arrangement: Arrangement) -> Iterator[range]:
        """Longer runs, since nothing is widened."""
        return row_runs(rows, len(arrangement.order) // 4, self)

    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        (codes, scales, *_), spans, size = self._pool, arrangement.spans or (), self.quant_format.code_bytes
        blocks, shifts = np.divmod(self.source.starts([rows]), BLOCK)
        starts, shape = shifts * scales.shape[1] + blocks, (len(blocks), len(arrangement.groups))
        codes = stretches_of(codes.ravel(), starts * size, tuple(scaled(run, size) for run in spans))
        ones = np.ones((shape[1], BLOCK), np.float32) if self.quant_format.has_input_scales else None
        return Blocks(codes.reshape(*shape, size), stretches_of(scales.ravel(), starts, spans), None, None, ones)
