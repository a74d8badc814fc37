"""The ranks of a program that runs on every one of them."""

import atexit
import os
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from shardwise.collectives import tensors
from shardwise.collectives.gloo import GlooGroup, distributed
from shardwise.collectives.group import Group, gather
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords

_GROUPS = WeakKeyDictionary[Any, Group]()  # ours, for as long as torch's default group lasts


class Mesh:
    """All the ranks that `shardwise.launch` or torchrun started, as one tensor-parallel group.

    Args:
        tp: The number of ranks, if it should be checked.
    """

    def __init__(self, *, tp: int | None = None, **unknown: Any) -> None:
        check_keywords(unknown, ["tp"])
        self._group = _group_of_all_ranks()
        self.rank: int = distributed.get_rank()
        self.tp: int = distributed.get_world_size()
        if tp is not None and check_integer("tp", tp, 1) != self.tp:
            raise InvalidArgument(f"tp is {tp}, but {self.tp} ranks were started. They must be equal.")

    def __repr__(self) -> str:
        return f"Mesh(tp={self.tp}) on rank {self.rank}"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def _sum(self, partial: Tensor) -> Tensor:
        return tensors.all_reduce(self._group, partial.detach().clone())

    def _from_first(self, value: Any) -> Any:
        return gather(self._group, None if self.rank else value)[0]

    def _share_random_state(self, device: str) -> None:
        torch.set_rng_state(torch.from_numpy(self._from_first(torch.get_rng_state().numpy())))
        if device != "cpu":
            module = torch.get_device_module(device)
            module.set_rng_state(torch.from_numpy(self._from_first(module.get_rng_state(device).numpy())), device)


def attach(group: Group) -> None:
    _GROUPS[distributed.group.WORLD] = group


def _group_of_all_ranks() -> Group:
    if not distributed.is_initialized():
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            raise ShardwiseError(
                "A mesh or a parallel layer needs a program that runs on every rank. Put the code in a function and "
                "call shardwise.launch(function, ranks=2), or start the script with torchrun --nproc-per-node 2."
            )
        distributed.init_process_group("gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    if distributed.group.WORLD not in _GROUPS:
        attach(GlooGroup(distributed.new_group(backend="gloo"), np.zeros(1, np.uint64)))
    return _GROUPS[distributed.group.WORLD]
