"""Collectives that stay on the GPUs, ordered on the current stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.distributed.collectives import cuda, tensors
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.process_group import ProcessGroup

# Each rank reads all of the others' values, which pays only while a sum is bound by latency.
SYMMETRIC_BYTES = 1 << 19
_VECTOR_BYTES = 16
# Newer versions of PyTorch have renamed both, and deprecate the names that 2.11 has.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
_reduce_scatter = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor


class Nccl:
    """Its group is not torch's default one, since some models gather their batches over that if it exists."""

    capturable = True

    def __init__(
        self, store: Any, rank: int, ranks: int, device: torch.device, host: ProcessGroup, heartbeat: NDArray[np.uint64]
    ) -> None:
        self.device, self._host, self._heartbeat = device, host, heartbeat
        backend, kind = cuda.nccl_backend(distributed.PrefixStore("backend", store), rank, ranks)
        backend._set_sequence_number_for_group()
        self._group = distributed.ProcessGroup(store, rank, ranks)
        self._group._set_default_backend(kind)
        self._group._register_backend(torch.device(device.type), kind, backend)

    def all_reduce(self, partial: Tensor, /) -> Tensor:
        if partial.device.type != self.device.type:
            return tensors.all_reduce(self._host, partial)
        self._heartbeat += 1
        return self._sum(partial.to(self.device)).to(partial.device) if partial.numel() else partial

    def all_gather(self, own: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """Joins the ranks' shards of an axis, which have these sizes."""
        self._heartbeat += 1
        padded = _stacked([own], axis, max(sizes))
        parts = padded.new_empty(len(sizes), *padded.shape[1:])
        _all_gather(parts, padded, group=self._group)
        return torch.cat([part.narrow(axis, 0, size) for part, size in zip(parts, sizes, strict=True)], axis)

    def reduce_scatter(self, partial: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """This rank's shard of the sum."""
        self._heartbeat += 1
        parts = _stacked(partial.split(list(sizes), axis), axis, max(sizes))
        own = parts.new_empty(1, *parts.shape[1:])
        _reduce_scatter(own, parts, group=self._group)
        return own[0].narrow(axis, 0, sizes[self._group.rank()]).clone(memory_format=torch.contiguous_format)

    def shut_down(self) -> None:
        self._group.shutdown()

    def _sum(self, partial: Tensor) -> Tensor:
        distributed.all_reduce(partial, group=self._group)
        return partial


class Symmetric(Nccl):
    """PyTorch's one-shot all-reduce, and NCCL for the sums that it cannot take."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._name = "shardwise"  # by which PyTorch's operations find the group
        self._group._set_group_name(self._name)
        distributed.distributed_c10d._register_process_group(self._name, self._group)
        self._staging = cuda.symmetric_buffer(SYMMETRIC_BYTES, self.device, self._name)

    def _sum(self, partial: Tensor) -> Tensor:
        # Only the dtype and the size may decide, since every rank must take the same way.
        size = partial.nbytes
        if partial.dtype not in (torch.float32, torch.bfloat16) or size > SYMMETRIC_BYTES or size % _VECTOR_BYTES:
            return super()._sum(partial)
        aligned = partial.clone() if partial.storage_offset() * partial.itemsize % _VECTOR_BYTES else partial
        staging = self._staging[:size].view(partial.dtype)
        return cuda.symmetric_sum(staging, aligned.view(-1), self._name).view(partial.shape)


def _stacked(parts: Sequence[Tensor], axis: int, size: int) -> Tensor:
    """NCCL needs equal parts. `axis` counts from the end."""
    padded = (torch.nn.functional.pad(each, (0, 0) * (-1 - axis) + (0, size - each.shape[axis])) for each in parts)
    return torch.stack(list(padded))
