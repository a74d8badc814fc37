"""The ranks of a program that runs on every one of them."""

import atexit
import os
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.collectives import cuda, tensors
from shardwise.collectives.batches import part_of
from shardwise.collectives.gloo import GlooGroup, distributed
from shardwise.collectives.group import Group, gather
from shardwise.collectives.links import Alone, Links, ThroughHost
from shardwise.collectives.nccl import Nccl
from shardwise.collectives.seeds import share_unchosen_seed
from shardwise.collectives.subgroups import OverGloo, Single, Subgroups, Teams, torch_group
from shardwise.collectives.torchrun import open_in_place
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords


@dataclass
class _Grid:
    """One shape of mesh. It is kept, so that making a Mesh again costs nothing."""

    splitting: Group
    replicas: Group
    links: Links | None = None  # among the splitting ranks
    torch_groups: dict[str, Any] = field(default_factory=dict)  # of the replicas, by backend


@dataclass
class Place:
    """What a rank has of its peers. Under torchrun, the links are opened when they are first needed."""

    group: Group
    heartbeat: NDArray[np.uint64]  # the group's
    subgroups: Subgroups = field(default_factory=OverGloo)
    device: str | None = None  # if `launch` gave it one
    links: Links | None = None
    way: str = "nccl"  # with which they were opened
    grids: dict[int, _Grid] = field(default_factory=dict)  # by tp
    meetings: int = 0
    is_seeded: bool = False  # whether Python's and NumPy's generators have been seen to


_PLACES = WeakKeyDictionary[Any, Place]()  # for as long as torch's default group lasts


class Mesh:
    """All the ranks that `shardwise.launch` or torchrun started, as `dp` replicas of `tp` consecutive ranks.

    Args:
        tp: The ranks that split one copy of a model. By default, as many as `dp` leaves.
        dp: The copies, each of which trains on its own part of a batch.
    """

    def __init__(self, *, tp: int | None = None, dp: int = 1, **unknown: Any) -> None:
        check_keywords(unknown, ["tp", "dp"])
        self._place = _place_among_all_ranks()
        ranks = distributed.get_world_size()
        self.dp: int = check_integer("dp", dp, 1)
        self.tp: int = max(1, ranks // self.dp) if tp is None else check_integer("tp", tp, 1)
        if self.tp * self.dp != ranks:
            raise InvalidArgument(
                f"tp is {self.tp} and dp is {dp}, but {ranks} ranks were started. That must be tp * dp."
            )
        self.rank: int = distributed.get_rank()
        self.dp_rank: int = self.rank // self.tp
        self.tp_rank: int = self.rank % self.tp
        self._world = self._place.group
        if self.tp not in self._place.grids:
            splitting = [range(first, first + self.tp) for first in range(0, ranks, self.tp)]
            self._place.grids[self.tp] = _Grid(self._open(splitting), self._open(self._replica_teams))
        self._grid = self._place.grids[self.tp]
        self._group, self._replicas = self._grid.splitting, self._grid.replicas

    def split_batch(self, batch: Any) -> Any:
        """This replica's rows of a tensor, or of each tensor in a dict or a tuple. They need not divide by `dp`."""
        return part_of(batch, self.dp_rank, self.dp)

    def __repr__(self) -> str:
        return f"Mesh(tp={self.tp}, dp={self.dp}) on rank {self.rank}"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    @property
    def _replica_teams(self) -> Teams:
        return [range(first, self.tp * self.dp, self.tp) for first in range(self.tp)]

    def _open(self, teams: Teams) -> Group:
        if len(teams) == 1:
            return self._world
        return Single() if len(teams[0]) == 1 else self._place.subgroups.open(teams)

    def _sum(self, partial: Tensor) -> Tensor:
        """Over the ranks of one replica."""
        return self._sum_in_place(partial.detach().clone(memory_format=torch.contiguous_format))

    def _sum_in_place(self, own: Tensor) -> Tensor:
        if self._grid.links is None and not own.is_cuda:
            return tensors.all_reduce(self._group, own)
        return self._links(str(own.device)).all_reduce(own)

    def _nccl_for(self, tensor: Tensor) -> Nccl | None:
        links = self._grid.links
        return links if isinstance(links, Nccl) and links._device == tensor.device else None

    def _links(self, device: str, way: str = "auto") -> Links:
        place = self._place
        if place.links is None:
            place.way = place.way if way == "auto" else way
            place.links = open_in_place(place.way, device, self._world)
        elif way not in ("auto", place.way) and self.tp * self.dp > 1:
            raise InvalidArgument(
                f"all_reduce is {way!r}, but these ranks have opened their links with {place.way!r}. "
                "Give the option to launch, or under torchrun to the first load."
            )
        if self._grid.links is None:
            self._grid.links = place.links if self.dp == 1 else self._links_in_replica(device)
        return self._grid.links

    def _links_in_replica(self, device: str) -> Links:
        """They take the route that passed its check among all the ranks."""
        if self.tp == 1:
            return Alone()
        if not isinstance(self._place.links, Nccl):
            return ThroughHost(self._group)
        store = self._store(f"replica {self.dp_rank} of {self.dp}")
        return Nccl(store, self.tp_rank, self.tp, cuda.use_device(device), self._group, np.zeros(1, np.uint64))

    def _torch_replicas(self, device: str) -> Any:
        """torch's group of the ranks that hold the same slices as this one. Every rank makes the call."""
        backend = "nccl" if device.startswith("cuda") and isinstance(self._place.links, Nccl) else "gloo"
        if backend not in self._grid.torch_groups:
            self._grid.torch_groups[backend] = torch_group(self._replica_teams, backend)
        return self._grid.torch_groups[backend]

    def _store(self, purpose: str) -> Any:
        return distributed.PrefixStore(f"shardwise/{purpose}", distributed.distributed_c10d._get_default_store())

    def _from_first(self, value: Any) -> Any:
        return gather(self._world, None if self.rank else value)[0]


def attach(place: Place) -> None:
    _PLACES[distributed.group.WORLD] = place


def _place_among_all_ranks() -> Place:
    if not distributed.is_initialized():
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            raise ShardwiseError(
                "A mesh or a parallel layer needs a program that runs on every rank. Put the code in a function and "
                "call shardwise.launch(function, ranks=2), or start the script with torchrun --nproc-per-node 2."
            )
        distributed.init_process_group("gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    if distributed.group.WORLD not in _PLACES:
        heartbeat = np.zeros(1, np.uint64)
        attach(Place(GlooGroup(distributed.new_group(backend="gloo"), heartbeat), heartbeat))
        share_unchosen_seed(_PLACES[distributed.group.WORLD].group)
    return _PLACES[distributed.group.WORLD]
