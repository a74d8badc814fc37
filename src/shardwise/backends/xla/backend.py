"""One rank's weights and caches. They reach the device only in `program`, when all the ranks' shapes are known."""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np

from shardwise.backends.interface import Capacity
from shardwise.backends.xla.cache import CacheShard
from shardwise.backends.xla.devices import Devices
from shardwise.backends.xla.matrices import MatrixShard
from shardwise.quantization.codes import Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import READABLE, STORAGE, Array


class XlaBackend:
    weight_bytes = 0  # a program counts them, with their padding

    def __init__(self, devices: Devices, rank: int, dtype: str, capacity: Capacity) -> None:
        self._devices, self._rank, self._dtype, self._capacity = devices, rank, dtype, capacity

    def matrix(
        self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None, dtype: str | None = None
    ) -> MatrixShard:
        return MatrixShard(*shape, dtype or self._dtype, zip(pieces), bias)

    def quantized_matrix(
        self,
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        bias: Array | None,
    ) -> MatrixShard:
        order = None if arrangement.is_in_order else arrangement.order
        inputs, blocks = len(arrangement.columns), len(arrangement.groups)
        return MatrixShard(outputs, inputs, self._dtype, pieces, bias, quant_format, blocks, order)

    def read_rows(self, matrix: MatrixShard, rows: range) -> Array:
        [values] = self._planes(matrix, rows)
        return values[:, : matrix.inputs].view(STORAGE[matrix.dtype])

    def read_blocks(self, matrix: MatrixShard, rows: range) -> Blocks:
        assert matrix.quant_format and matrix.held
        codes, scales, *zeros = (plane[:, : matrix.blocks] for plane in self._planes(matrix, rows))
        items = scales.view(READABLE[matrix.quant_format.scale_storage]).reshape(codes.shape[:2])
        input_scales = None
        if (held := matrix.held.input_scales) is not None:
            input_scales = np.array(self._devices.part_of(held, self._rank)[matrix.expert])[: matrix.blocks]
        return Blocks(codes, items, zeros[0] if zeros else None, None, input_scales)

    def cache(self, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> CacheShard:
        assert vectors == 2, "the platform declines latent attention"
        return CacheShard(self._rank, self._capacity.cache_blocks, kv_heads, head_dim, dtype)

    def state(self, shape: tuple[int, ...]) -> NoReturn:
        raise NotImplementedError("The platform declines models with a recurrent state.")

    def _planes(self, matrix: MatrixShard, rows: range) -> list[Array]:
        assert matrix.held
        place = (*matrix.expert, slice(rows.start, rows.stop))
        return [np.array(self._devices.part_of(plane, self._rank)[place]) for plane in matrix.held.planes]
