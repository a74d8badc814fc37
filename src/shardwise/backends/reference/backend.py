"""Weights and caches as torch tensors on any device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import cast

import torch

from shardwise.backends.interface import Capacity, Chunk, Forward, place_pieces
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.reference.cache import TorchCache
from shardwise.backends.reference.int4 import TiledWeight
from shardwise.backends.reference.matrices import TorchMatrix
from shardwise.backends.reference.operations import TorchOperations
from shardwise.backends.reference.quantized import QuantizedWeight
from shardwise.backends.reference.recurrent import TorchState
from shardwise.backends.reference.sampler import TorchSampler
from shardwise.backends.reference.samples import TorchSamples
from shardwise.backends.reference.step import Step
from shardwise.backends.reference.tensor_kernels import ReferenceKernels
from shardwise.backends.reference.workspace import Workspace
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.communicator import Communicator, ThroughHost
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.quantization.codes import Blocks, QuantFormat
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import Array
from shardwise.tensors.torch_arrays import to_array


class ReferenceBackend:
    def __init__(
        self,
        device: str,
        dtype: str,
        capacity: Capacity,
        group: ProcessGroup,
        threads: int,
        communicator: Communicator | None = None,
    ) -> None:
        """Without a communicator, rows are summed over the group in host memory."""
        torch.set_num_threads(threads)
        self._device, self._dtype = torch.device(device), getattr(torch, dtype)
        self._capacity, self._workspace = (
            capacity,
            Workspace(self._device, self._dtype, communicator or ThroughHost(group)),
        )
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
        dtype = torch.float32 if self._device.type == "cpu" else self._dtype  # whichever is faster to widen to
        weight = QuantizedWeight.of(outputs, quant_format, arrangement, pieces, self._device, dtype)
        return self._held(TiledWeight.tiled(weight) if TiledWeight.suits(weight) else weight, bias)

    def read_rows(self, matrix: TorchMatrix, rows: range) -> Array:
        return to_array(matrix.weight[rows.start : rows.stop])

    def read_blocks(self, matrix: TorchMatrix, rows: range) -> Blocks:
        return cast(QuantizedWeight, matrix.weight).blocks(slice(rows.start, rows.stop))

    def cache(self, kv_heads: int, head_dim: int, dtype: str, vectors: int = 2) -> TorchCache:
        self._caches.append(TorchCache(self._capacity, kv_heads, head_dim, dtype, self._device, vectors))
        return self._caches[-1]

    def state(self, shape: tuple[int, ...]) -> TorchState:
        return TorchState(self._capacity.state_slots, shape, self._device)

    def _held(self, weight: torch.Tensor | QuantizedWeight, bias: Array | None) -> TorchMatrix:
        self.weight_bytes += weight.nbytes
        return TorchMatrix(weight, None if bias is None else torch.from_numpy(bias).to(self._device))

    def prepare(self, forward: Forward, vocabulary: int = 0) -> "ReferenceRunner":
        """It samples if it is told the size of the vocabulary, all of which it must have."""
        if self._device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length of the keys
        sampler = TorchSampler(self._capacity.step_outputs, vocabulary, self._device) if vocabulary else None
        return ReferenceRunner(forward, self._caches, self._workspace, self._capacity, sampler)

    def for_tensors(self) -> ReferenceKernels:
        return ReferenceKernels(self, self._workspace)


@dataclass
class ReferenceRunner(ModelRunner):
    _forward: Forward
    _caches: Sequence[TorchCache]
    _workspace: Workspace
    _capacity: Capacity
    sampler: TorchSampler | None = None

    @torch.inference_mode()
    def run(
        self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()
    ) -> Logits | TorchSamples:
        device, sampler = self._workspace.device, self.sampler
        for pair, cache in product([pair for chunk in chunks for pair in chunk.copies], self._caches):
            cache.copy_block(*pair)
        step = Step(chunks, self._capacity, device, sampler.sampled if sampler else None)
        operations = TorchOperations(self._workspace, step, capturing)
        logits = self._forward(operations)
        states = operations.captured + operations.shared
        if not sampler:
            return Logits(logits.float().cpu().numpy(), [each.cpu().numpy() for each in states])
        sampler(logits, picks)
        sampled = sampler.sampled.to("cpu", non_blocking=logits.is_cuda)
        done = torch.cuda.current_stream(device).record_event() if logits.is_cuda else None
        return TorchSamples(logits, states, sampled, done)
