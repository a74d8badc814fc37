"""Evenly spaced ranks of a program, and their collectives on tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.distributed.collectives import tensors
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.nccl import Nccl
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.distributed.collectives.subgroups import OverGloo, Single, Subgroups, torch_group
from shardwise.distributed.collectives.torchrun import open_in_place

T = TypeVar("T")


@dataclass
class Place:
    """What a rank has of its peers. Under torchrun, the links are opened when they are first needed."""

    group: ProcessGroup
    heartbeat: NDArray[np.uint64]  # the group's
    subgroups: Subgroups = field(default_factory=OverGloo)
    device: str | None = None  # if `launch` gave it one
    links: Communicator | None = None
    way: str = "nccl"  # with which they were opened
    lines: dict[tuple[int, int], "AxisGroup"] = field(default_factory=dict)  # kept, so that a second Mesh costs nothing
    meetings: int = 0
    is_seeded: bool = False  # whether Python's and NumPy's generators have been seen to

    def line(self, size: int, stride: int) -> "AxisGroup":
        """Every rank makes the first call for each."""
        key = size, stride if size > 1 else 1
        if key not in self.lines:
            self.lines[key] = AxisGroup(self, *key)
        return self.lines[key]

    def open_links(self, device: str) -> Communicator:
        self.links = self.links or open_in_place(self.way, device, self.group)
        return self.links


class AxisGroup:
    """`size` ranks, `stride` apart, of which this one is number `index`."""

    def __init__(self, place: Place, size: int, stride: int) -> None:
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self.size, self.stride, self.index = size, stride, int(rank // stride % size)
        self._teams = [range(each, each + size * stride, stride) for each in range(ranks) if not each // stride % size]
        self.ranks = next(team for team in self._teams if rank in team)
        self._place, self._is_all = place, size == ranks
        self.group = place.group if self._is_all else Single() if size == 1 else place.subgroups.open(self._teams)
        self._nccl: Nccl | None = None
        self._torch_groups: dict[str, Any] = {}
        self.backward_pass = -1  # the last that has crossed this line, and which its ranks therefore make together

    def __deepcopy__(self, memo: object) -> "AxisGroup":
        return self

    def gather_objects(self, own: T) -> list[T]:
        return gather(self.group, own)

    def sum(self, partial: Tensor) -> Tensor:
        return self.sum_in_place(partial.detach().clone(memory_format=torch.contiguous_format))

    def sum_in_place(self, own: Tensor) -> Tensor:
        if self.size == 1:
            return own
        nccl = self._nccl_for(own)
        return nccl.all_reduce(own) if nccl else tensors.all_reduce(self.group, own)

    def gather_parts(self, own: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """Joins the ranks' parts of an axis, which have these sizes."""
        if nccl := self._nccl_for(own):
            return nccl.gather_parts(own, axis % own.ndim - own.ndim, sizes)
        whole = own.new_zeros(*own.shape[:axis], sum(sizes), *own.shape[axis:][1:])
        whole.split(list(sizes), axis)[self.index].copy_(own)
        return self.sum_in_place(whole)

    def sum_into_parts(self, partial: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """This rank's part of the sum."""
        if nccl := self._nccl_for(partial):
            return nccl.sum_into_parts(partial, axis % partial.ndim - partial.ndim, sizes)
        own: Tensor = self.sum(partial).split(list(sizes), axis)[self.index]
        return own.clone(memory_format=torch.contiguous_format)

    def torch_group(self, device: str) -> Any:
        """Every rank makes the first call for each kind of device."""
        backend = "nccl" if device.startswith("cuda") and isinstance(self._place.links, Nccl) else "gloo"
        if backend not in self._torch_groups:
            self._torch_groups[backend] = torch_group(self._teams, backend)
        return self._torch_groups[backend]

    def _nccl_for(self, tensor: Tensor) -> Nccl | None:
        """If that route passed its check among all the ranks."""
        among_all = self._place.open_links(str(tensor.device)) if tensor.is_cuda else self._place.links
        if not isinstance(among_all, Nccl) or among_all._device != tensor.device:
            return None
        if self._nccl is None and not self._is_all:
            store, heartbeat = store_for(f"links of {self.ranks}"), np.zeros(1, np.uint64)
            self._nccl = Nccl(store, self.index, self.size, tensor.device, self.group, heartbeat)
        return self._nccl or among_all


def store_for(purpose: str) -> Any:
    return distributed.PrefixStore(f"shardwise/{purpose}", distributed.distributed_c10d._get_default_store())
