"""Weights and caches on one GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.cuda import planes
from shardwise.backends.cuda.attention import CudaCache
from shardwise.backends.cuda.block_copier import BlockCopier
from shardwise.backends.cuda.device import Capture, CudaDevice, capture_graph
from shardwise.backends.cuda.matrices import CudaMatrix, Weight
from shardwise.backends.cuda.operations import Workspace
from shardwise.backends.cuda.runner import CudaRunner
from shardwise.backends.cuda.sampler import DeviceSampler
from shardwise.backends.cuda.tensor_kernels import CudaKernels
from shardwise.backends.interface import Capacity, Forward, place_pieces
from shardwise.backends.reference.recurrent import TorchState
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.quantization.codes import BLOCK, Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import Array
from shardwise.tensors.torch_arrays import to_array

_SLAB_BYTES, _ALIGNMENT = 256 << 20, 512


class CudaBackend:
    def __init__(self, gpu: CudaDevice, communicator: Communicator, dtype: str, capacity: Capacity) -> None:
        self._gpu, self._communicator, self._dtype, self._capacity = gpu, communicator, getattr(torch, dtype), capacity
        self.weight_bytes = 0
        self._caches: list[CudaCache] = []
        self._slab = gpu.empty(0, dtype=torch.uint8)  # what is left of it

    def matrix(
        self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None, dtype: str | None = None
    ) -> CudaMatrix:
        values = self._room(*shape, dtype=getattr(torch, dtype) if dtype else self._dtype)
        for target, piece in self._pieces([values], zip(pieces)):
            self._gpu.write(target, piece)
        return CudaMatrix(Weight(values, shape[1], self._optional(bias)), "dense", *shape)

    def quantized_matrix(
        self,
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        bias: Array | None,
    ) -> CudaMatrix:
        blocks = len(arrangement.groups)
        codes = self._room(outputs, planes.row_words(blocks, quant_format.code_bytes), dtype=torch.int32)
        scales = self._room(outputs, blocks, dtype=getattr(torch, quant_format.scale_storage))
        zeros = self._room(outputs, blocks, dtype=torch.uint8) if quant_format.has_zeros else None
        factors = self._room(outputs, 1, dtype=torch.float32) if quant_format.traits.has_factors else None
        input_scales = self._room(blocks, BLOCK, dtype=torch.float32) if quant_format.has_input_scales else None
        for target, piece in self._pieces([codes, scales, zeros, factors, input_scales], pieces):
            if target is input_scales:  # which lie like one row of codes
                planes.to_planes(self._gpu.tensor(piece)[None].view(torch.uint8), target.view(torch.int32).view(1, -1))
            elif piece.ndim == 3:
                planes.to_planes(self._gpu.tensor(piece), target, quant_format.traits.has_table)
            else:
                self._gpu.write(target, piece)
        order = self._optional(None if arrangement.is_in_order else arrangement.order)
        weight = Weight(codes, blocks * BLOCK, self._optional(bias), scales, zeros, order, factors, input_scales)
        return CudaMatrix(weight, quant_format.kind, outputs, len(arrangement.columns))

    def read_rows(self, matrix: CudaMatrix, rows: range) -> Array:
        return to_array(matrix.weight.items[rows.start : rows.stop])

    def read_blocks(self, matrix: CudaMatrix, rows: range) -> Blocks:
        weight, chosen = matrix.weight, slice(rows.start, rows.stop)
        assert weight.scales is not None
        zeros, factors = (None if each is None else to_array(each[chosen]) for each in (weight.zeros, weight.factors))
        input_scales = None
        if (row := weight.input_scales) is not None:
            by_block = planes.from_planes(row.view(torch.int32).view(1, -1), len(row), BLOCK * row.itemsize)
            input_scales = to_array(by_block[0].view(torch.float32))
        form = QuantFormat(matrix.kind)
        codes = planes.from_planes(weight.items[chosen], weight.depth // BLOCK, form.code_bytes, form.traits.has_table)
        return Blocks(to_array(codes), to_array(weight.scales[chosen]), zeros, factors, input_scales)

    def cache(self, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> CudaCache:
        self._caches.append(CudaCache(self._capacity, kv_heads, head_dim, dtype, self._gpu.device, vectors))
        return self._caches[-1]

    def state(self, shape: tuple[int, ...]) -> TorchState:
        """The tokens that pad a step write to one more slot."""
        return TorchState(self._capacity.state_slots + 1, shape, self._gpu.device)

    def prepare(self, forward: Forward, vocab_ranges: Sequence[range] = (), rank: int = 0) -> CudaRunner:
        """It samples if it is told every rank's range of the vocabulary."""
        gpu, communicator, capacity, capture = self._gpu, self._communicator, self._capacity, self._capture()
        sampler = DeviceSampler(gpu, communicator, vocab_ranges, rank, capacity.step_outputs) if vocab_ranges else None
        sampled = sampler.sampled if sampler else gpu.empty(1, dtype=torch.int32)
        workspace = Workspace(gpu, self._dtype, communicator, sampled)
        return CudaRunner(forward, workspace, sampler, BlockCopier(gpu, self._caches, capture), capacity, capture)

    def for_tensors(self) -> CudaKernels:
        return CudaKernels(self, self._dtype, self._gpu, self._communicator)

    def _capture(self) -> Capture | None:
        if not self._gpu.is_real:  # the interpreter has no graphs, but repeats a step's launches as one would
            return lambda work: work
        return partial(capture_graph, torch.cuda.graph_pool_handle()) if self._communicator.capturable else None

    def _room(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """PyTorch would lose a tenth of the memory between the thousands of small matrices of a model's experts."""
        size = math.prod(shape) * dtype.itemsize
        if not 0 < size <= _SLAB_BYTES // 16:
            return self._gpu.empty(*shape, dtype=dtype)
        if size > len(self._slab):
            self._slab = self._gpu.empty(min(_SLAB_BYTES, max(16 * size, self.weight_bytes)), dtype=torch.uint8)
        taken, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)

    def _pieces(self, parts: Sequence[Tensor | None], pieces: Iterable[Any]) -> Iterator[tuple[Tensor, Array]]:
        self.weight_bytes += sum(part.nbytes for part in parts if part is not None)
        return place_pieces(parts, pieces)

    def _optional(self, values: Array | None) -> Tensor | None:
        return None if values is None else self._gpu.tensor(values)
