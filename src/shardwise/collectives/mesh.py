"""The ranks of a program that runs on every one of them."""

import atexit
import os
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from shardwise.collectives import tensors
from shardwise.collectives.gloo import GlooGroup, distributed
from shardwise.collectives.group import Group, gather
from shardwise.collectives.links import Links
from shardwise.collectives.torchrun import open_in_place
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords


@dataclass
class Place:
    """What a rank has of its peers. Under torchrun, the links are opened when they are first needed."""

    group: Group
    device: str | None = None  # if `launch` gave it one
    links: Links | None = None
    way: str = "nccl"  # with which they were opened


_PLACES = WeakKeyDictionary[Any, Place]()  # for as long as torch's default group lasts


class Mesh:
    """All the ranks that `shardwise.launch` or torchrun started, as one tensor-parallel group.

    Args:
        tp: The number of ranks, if it should be checked.
    """

    def __init__(self, *, tp: int | None = None, **unknown: Any) -> None:
        check_keywords(unknown, ["tp"])
        self._place = _place_among_all_ranks()
        self._group = self._place.group
        self.rank: int = distributed.get_rank()
        self.tp: int = distributed.get_world_size()
        if tp is not None and check_integer("tp", tp, 1) != self.tp:
            raise InvalidArgument(f"tp is {tp}, but {self.tp} ranks were started. They must be equal.")

    def __repr__(self) -> str:
        return f"Mesh(tp={self.tp}) on rank {self.rank}"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def _sum(self, partial: Tensor) -> Tensor:
        own = partial.detach().clone(memory_format=torch.contiguous_format)
        if self._place.links is None and not own.is_cuda:
            return tensors.all_reduce(self._group, own)
        return self._links(str(own.device)).all_reduce(own)

    def _links(self, device: str, way: str = "auto") -> Links:
        place = self._place
        if place.links is None:
            place.way = place.way if way == "auto" else way
            place.links = open_in_place(place.way, device, self._group)
        elif way not in ("auto", place.way) and self.tp > 1:
            raise InvalidArgument(
                f"all_reduce is {way!r}, but these ranks have opened their links with {place.way!r}. "
                "Give the option to launch, or under torchrun to the first load."
            )
        return place.links

    def _from_first(self, value: Any) -> Any:
        return gather(self._group, None if self.rank else value)[0]

    def _share_random_state(self, device: str) -> None:
        torch.set_rng_state(torch.from_numpy(self._from_first(torch.get_rng_state().numpy())))
        if device != "cpu":
            module = torch.get_device_module(device)
            module.set_rng_state(torch.from_numpy(self._from_first(module.get_rng_state(device).numpy())), device)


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
        attach(Place(GlooGroup(distributed.new_group(backend="gloo"), np.zeros(1, np.uint64))))
    return _PLACES[distributed.group.WORLD]
