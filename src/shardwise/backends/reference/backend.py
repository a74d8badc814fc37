"""Weights and caches as torch tensors on any device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import cast

import torch

from shardwise.backends.interface import Capacity, Chunk, Forward, place_pieces
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.reference.cache import TorchCache
from shardwise.backends.reference.operations import TorchMatrix, TorchOperations
from shardwise.backends.reference.quantized import QuantizedWeight
from shardwise.backends.reference.recurrent import TorchState
from shardwise.backends.reference.tensor_kernels import ReferenceKernels
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.quantization.codes import Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import Array
from shardwise.tensors.torch_arrays import to_array


class ReferenceBackend:
    def __init__(self, device: str, dtype: str, capacity: Capacity, group: ProcessGroup, threads: int) -> None:
        torch.set_num_threads(threads)
        self._device, self._dtype = torch.device(device), getattr(torch, dtype)
        self._capacity, self._group = capacity, group
        self._caches: list[TorchCache] = []
        self.weight_bytes = 0

    def matrix(
        self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None, dtype: str | None = None
    ) -> TorchMatrix:
        weight = torch.empty(shape, dtype=getattr(torch, dtype) if dtype else self._dtype, device=self._device)
        for target, values in place_pieces([weight], zip(pieces)):
            target[:] = torch.from_numpy(values).view(weight.dtype)
        return self._held(weight, bias)

    def quantized_matrix(
        self,
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        bias: Array | None,
    ) -> TorchMatrix:
        return self._held(QuantizedWeight.of(outputs, quant_format, arrangement, pieces, self._device), bias)

    def read_rows(self, matrix: TorchMatrix, rows: range) -> Array:
        return to_array(matrix.weight[rows.start : rows.stop])

    def read_blocks(self, matrix: TorchMatrix, rows: range) -> Blocks:
        weight, chosen = cast(QuantizedWeight, matrix.weight), slice(rows.start, rows.stop)
        zeros, factors = (None if each is None else to_array(each[chosen]) for each in (weight.zeros, weight.factors))
        input_scales = None if weight.input_scales is None else to_array(weight.input_scales)
        return Blocks(to_array(weight.codes[chosen]), to_array(weight.scales[chosen]), zeros, factors, input_scales)

    def cache(self, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> TorchCache:
        self._caches.append(TorchCache(self._capacity, kv_heads, head_dim, dtype, self._device, vectors))
        return self._caches[-1]

    def state(self, shape: tuple[int, ...]) -> TorchState:
        return TorchState(self._capacity.state_slots, shape, self._device)

    def _held(self, weight: torch.Tensor | QuantizedWeight, bias: Array | None) -> TorchMatrix:
        self.weight_bytes += weight.nbytes
        return TorchMatrix(weight, None if bias is None else torch.from_numpy(bias).to(self._device))

    def prepare(self, forward: Forward) -> "ReferenceRunner":
        return ReferenceRunner(forward, self._caches, self._group, self._device, self._capacity)

    def for_tensors(self) -> ReferenceKernels:
        return ReferenceKernels(self, self._dtype, self._group)


@dataclass
class ReferenceRunner(ModelRunner):
    _forward: Forward
    _caches: Sequence[TorchCache]
    _group: ProcessGroup
    _device: torch.device
    _capacity: Capacity

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        operations = TorchOperations(chunks, capturing, self._group, self._device, self._capacity)
        with torch.inference_mode():
            for chunk in chunks:
                for cache, pair in product(self._caches, chunk.copies):
                    cache.copy_block(*pair)
            return Logits(self._forward(operations).cpu().numpy(), operations.captured + operations.shared)
