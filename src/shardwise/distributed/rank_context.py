"""What one rank of `launch` or torchrun knows about the others. Every mesh of the process shares it."""

import atexit
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from shardwise.distributed.axis_group import AxisGroup
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.over_network import OverNetwork, open_links
from shardwise.distributed.collectives.process_group import ProcessGroup, has_launcher
from shardwise.distributed.collectives.subgroups import Subgroups
from shardwise.distributed.collectives.torchrun import open_in_place
from shardwise.distributed.links import Links
from shardwise.distributed.seeds import share_unchosen_seed
from shardwise.errors import InvalidArgument, ShardwiseError


@dataclass
class RankContext:
    cpu_group: ProcessGroup  # of all the ranks
    heartbeat: NDArray[np.uint64]  # that group's
    subgroups: Subgroups
    device: str | None = None  # if `launch` gave it one
    communicator: Communicator | None = None  # under torchrun, it is opened when it is first needed
    all_reduce: str = "nccl"  # the route with which it is opened
    is_seeded: bool = False  # whether Python's and NumPy's generators have been seen to
    barriers: int = 0
    groups: dict[tuple[int, int], AxisGroup] = field(default_factory=dict)  # kept, so that a second Mesh costs nothing

    @property
    def world(self) -> AxisGroup:
        return self.group(distributed.get_world_size(), 1)

    @cached_property
    def links(self) -> Links:
        """Every rank asks for them."""
        return self.subgroups.links if isinstance(self.subgroups, OverNetwork) else open_links(self.cpu_group)

    def group(self, size: int, stride: int) -> AxisGroup:
        """Every rank makes the first call for each."""
        key = size, stride if size > 1 else 1
        if key not in self.groups:
            self.groups[key] = AxisGroup(self, *key)
        return self.groups[key]

    def open_communicator(self, device: str, all_reduce: str = "auto") -> Communicator:
        if self.communicator is None:
            self.all_reduce = self.all_reduce if all_reduce == "auto" else all_reduce
            self.communicator = open_in_place(self.all_reduce, device, self.cpu_group, self.subgroups)
        elif all_reduce not in ("auto", self.all_reduce) and self.world.size > 1:
            raise InvalidArgument(
                f"all_reduce is {all_reduce!r}, but these ranks already use {self.all_reduce!r}. "
                "Give the option to launch, or under torchrun to the first load."
            )
        return self.communicator


_CONTEXTS = WeakKeyDictionary[Any, RankContext]()  # for as long as torch's default group lasts


def set_rank_context(context: RankContext) -> None:
    _CONTEXTS[distributed.group.WORLD] = context


def rank_context() -> RankContext:
    """Under torchrun, the first call connects the ranks."""
    if not distributed.is_initialized():
        if not has_launcher():
            raise ShardwiseError(
                "A mesh or a parallel layer needs a program that runs on every rank. Put the code in a function and "
                "call shardwise.launch(function, ranks=2), or start the script with torchrun --nproc-per-node 2."
            )
        distributed.init_process_group("gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    if distributed.group.WORLD not in _CONTEXTS:
        heartbeat, subgroups = np.zeros(1, np.uint64), OverNetwork()
        group = subgroups.open([range(distributed.get_world_size())], heartbeat)
        set_rank_context(RankContext(group, heartbeat, subgroups))
        share_unchosen_seed(group)
    return _CONTEXTS[distributed.group.WORLD]
