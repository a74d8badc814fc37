"""Evenly spaced ranks of a program, and their collectives on tensors."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwise.distributed.channel import Channel
from shardwise.distributed.collectives import tensors
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.nccl import Nccl
from shardwise.distributed.collectives.process_group import gather
from shardwise.distributed.collectives.subgroups import Single, torch_group

if TYPE_CHECKING:
    from shardwise.distributed.rank_context import RankContext

T = TypeVar("T")


class AxisGroup:
    """`size` ranks, `stride` apart, of which this one is number `index`."""

    def __init__(self, context: "RankContext", size: int, stride: int) -> None:
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self.size, self.stride, self.index = size, stride, int(rank // stride % size)
        self._teams = [range(each, each + size * stride, stride) for each in range(ranks) if not each // stride % size]
        self.ranks = next(team for team in self._teams if rank in team)
        self._context, self._is_all = context, size == ranks
        self.cpu_group = context.cpu_group
        if not self._is_all:
            self.cpu_group = Single() if size == 1 else context.subgroups.open(self._teams)
        self._nccl: Nccl | None = None
        self._torch_groups: dict[str, Any] = {}
        self.backward_pass = -1  # the last that has crossed this group, and which its ranks therefore make together

    def __deepcopy__(self, memo: object) -> "AxisGroup":
        return self

    @property
    def shares_memory(self) -> bool:
        return hasattr(self.cpu_group, "copy_from")

    def gather_objects(self, own: T) -> list[T]:
        return gather(self.cpu_group, own)

    def gather_merged(self, own: dict[Any, T]) -> dict[Any, T]:
        """Every rank's entries. Of equal keys, the last rank's counts."""
        return {key: value for each in self.gather_objects(own) for key, value in each.items()}

    def broadcast_object(self, value: Any) -> Any:
        """The first rank's."""
        return self.gather_objects(None if self.index else value)[0]

    def all_reduce(self, partial: Tensor) -> Tensor:
        return self.all_reduce_in_place(partial.detach().clone(memory_format=torch.contiguous_format))

    def all_reduce_in_place(self, own: Tensor) -> Tensor:
        if self.size == 1:
            return own
        nccl = self._nccl_for(own)
        return nccl.all_reduce(own) if nccl else tensors.all_reduce(self.cpu_group, own)

    def all_gather(self, own: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """Joins the ranks' shards of an axis, which have these sizes."""
        if nccl := self._nccl_for(own):
            return nccl.all_gather(own, axis % own.ndim - own.ndim, sizes)
        whole = own.new_zeros(*own.shape[:axis], sum(sizes), *own.shape[axis:][1:])
        whole.split(list(sizes), axis)[self.index].copy_(own)
        return self.all_reduce_in_place(whole)

    def reduce_scatter(self, partial: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        """This rank's shard of the sum."""
        if nccl := self._nccl_for(partial):
            return nccl.reduce_scatter(partial, axis % partial.ndim - partial.ndim, sizes)
        own: Tensor = self.all_reduce(partial).split(list(sizes), axis)[self.index]
        return own.clone(memory_format=torch.contiguous_format)

    @cached_property
    def neighbours(self) -> dict[int, Channel]:
        """To the rank before (-1) and the one after (1), where there is one. Every rank asks for them."""
        links, purpose = self._context.links, f"neighbours {self.size} by {self.stride}"
        steps = [step for step in (-1, 1) if 0 <= self.index + step < self.size]
        return {step: Channel(links.between(purpose, self.ranks[self.index + step])) for step in steps}

    def torch_group(self, device: str) -> Any:
        """Every rank makes the first call for each kind of device."""
        backend = "nccl" if device.startswith("cuda") and isinstance(self._context.communicator, Nccl) else "gloo"
        if backend not in self._torch_groups:
            self._torch_groups[backend] = torch_group(self._teams, backend)
        return self._torch_groups[backend]

    def _nccl_for(self, tensor: Tensor) -> Nccl | None:
        """If that route passed its check among all the ranks."""
        context = self._context
        among_all = context.open_communicator(str(tensor.device)) if tensor.is_cuda else context.communicator
        if not isinstance(among_all, Nccl) or among_all.device != tensor.device:
            return None
        if self._nccl is None and not self._is_all:
            store, heartbeat = store_for(f"communicator of {self.ranks}"), np.zeros(1, np.uint64)
            self._nccl = Nccl(store, self.index, self.size, tensor.device, self.cpu_group, heartbeat)
        return self._nccl or among_all


def store_for(purpose: str) -> Any:
    return distributed.PrefixStore(f"shardwise/{purpose}", distributed.distributed_c10d._get_default_store())
