"""A module's tensors on the devices. They pass through the host one at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import torch
from torch import Tensor

from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.protocol.messages import ShardRequest
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.autoshard.worker.xla.arrays import for_jax, from_jax
from shardwise.backends.xla.devices import Devices
from shardwise.global_tensor.slicing import select
from shardwise.nn.uniform_wiring import index_maps, layouts_of
from shardwise.sharding.module_plan import ModulePlan
from shardwise.tensors.dtypes import Array
from shardwise.tensors.gather import Patch, Selection, patches
from shardwise.tensors.module_tree import named_tensors
from shardwise.tensors.torch_arrays import read_tensor, to_array


class DeviceWeights(WeightReader):
    """`arrays` has the tensors by their first names, and after them the four tables of each of `sites`.

    It answers a save's requests as if one rank held the whole module.
    """

    def __init__(
        self, skeleton: Skeleton, plan: ModulePlan, devices: Devices, count_read: Callable[[int], None]
    ) -> None:
        """The plan is a padded one."""
        super().__init__(skeleton.module, 0)
        self._skeleton, self._plan, self._devices, self._count_read = skeleton, plan, devices, count_read
        self.arrays: list[jax.Array] = []
        self.parts: list[Tensor] = []  # on meta: what one device has of each array
        self.split: set[int] = set()  # the arrays that differ between devices
        self.names: list[str] = []
        for name, tensor in named_tensors(skeleton.module):
            if not plan.weights[name].tied_to:
                self.names.append(name)
                self._add([self._load(name, tensor, rank) for rank in range(plan.tp if name in plan.splits else 1)])
        layouts = {
            site: layout for each in plan.regions.values() for site, layout in layouts_of(each, plan.weights).items()
        }
        self.sites = list(layouts)
        for layout in layouts.values():
            for table in zip(*(index_maps(layout, rank) for rank in range(plan.tp)), strict=True):
                self._add(table)
        self._last_shards = lru_cache(maxsize=1)(self._shards)  # a save asks for each tensor in pieces

    @property
    def bytes_per_device(self) -> int:
        return sum(each.nbytes for each in self.parts[: len(self.names)])

    def _load(self, name: str, tensor: Tensor, rank: int) -> Tensor:
        selection, split = self._plan.tensor(name).selection(rank), self._plan.splits.get(name)
        if rank and split and split.style == "once":
            return torch.zeros_like(tensor, device="cpu")
        if not tensor.is_meta:
            return select(tensor.detach(), selection)
        readers = 1 if split else self._plan.tp  # the progress bar expects every rank to read a whole tensor
        source = self._skeleton.sources[name]
        return read_tensor(source, selection, tensor.dtype, "cpu", lambda items: self._count_read(items * readers))

    def _add(self, parts: Sequence[Tensor]) -> None:
        """One part for each device, or one for them all."""
        self.parts.append(torch.empty(parts[0].shape, dtype=parts[0].dtype, device="meta"))
        if len(parts) > 1:
            self.split.add(len(self.arrays))
            self.arrays.append(self._devices.joined(for_jax(each.contiguous()) for each in parts))
        else:
            whole: Any = jax.device_put(for_jax(parts[0].contiguous()), self._devices.whole)
            self.arrays.append(whole.block_until_ready())

    def _read(self, request: ShardRequest) -> list[Patch]:
        shards = self._last_shards(request.name)
        return [patch for held, values in shards for patch in patches(held, request.wanted, values.__getitem__)]

    def _shards(self, name: str) -> list[tuple[Selection, Array]]:
        """What each device holds of a tensor, on the host."""
        array, tensor = self.arrays[self.names.index(name)], self._plan.tensor(name)
        ranks = range(self._plan.tp if tensor.splits else 1)
        return [(tensor.selection(rank), to_array(from_jax(self._devices.part_of(array, rank)))) for rank in ranks]
