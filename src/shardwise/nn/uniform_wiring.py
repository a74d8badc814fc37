"""Wiring for devices that all run one program: shards have equal shapes, and what differs between them is data.

A narrow rank repeats some of its own heads or channels, and the repeats are left out of every sum. Zeros in their
place could turn into NaNs, as in a norm without an epsilon.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.global_tensor.slicing import indices_of
from shardwise.nn.intercept import Intercept, statistics_by
from shardwise.nn.wiring import Reduce, wire
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.sharding.regions import Region, Weight, extent, owner_of
from shardwise.tensors.module_tree import channel_axis

ByRank = tuple[Ranges, ...]
Layout = tuple[ByRank, int]  # of a split axis: its padded ranges, and its whole size


class IndexMaps(NamedTuple):
    """Where one rank's shard of an axis lies."""

    indices: Tensor  # [local]: in the whole
    counts: Tensor  # [local]: false for a repeat, or for what an earlier rank has too
    positions: Tensor  # [whole]: in the shard, or 0
    is_held: Tensor  # [whole]


def padded(region: Region) -> Region:
    """Every rank gets the shapes and attributes of the widest. Only a numerical check shows that this is sound."""
    layouts = [each for each in (*(split.ranges for split in region.weights.values()), *region.norms.values()) if each]
    ranks = range(len(layouts[0]))
    widest = max(ranks, key=lambda rank: sum(total_length(each[rank]) for each in layouts))

    def pad(by_rank: ByRank) -> ByRank:
        if len(set(map(total_length, by_rank))) <= 1:
            return by_rank
        starts = sorted({run.start for own in by_rank for run in own})
        by_rank = tuple(_cut(own, starts) for own in by_rank)
        return tuple(_filled(own if total_length(own) else by_rank[widest], by_rank[widest]) for own in by_rank)

    return Region(
        {name: replace(split, ranges=pad(split.ranges)) for name, split in region.weights.items()},
        {path: (values[widest],) * len(ranks) for path, values in region.attributes.items()},
        {site: pad(by_rank) for site, by_rank in region.norms.items()},
        region.full_width,
    )


def _cut(own: Ranges, starts: list[int]) -> Ranges:
    """The last rank's query heads and the KV head after them are one run, where other ranks have two."""
    edges = ([run.start, *(start for start in starts if start in run[1:]), run.stop] for run in own)
    return tuple(range(*pair) for each in edges for pair in pairwise(each))


def _filled(own: Ranges, widest: Ranges) -> Ranges:
    """Run by run, so that the parts of a fused matrix start at the same places on every rank."""
    runs: list[range] = []
    for run, wanted in zip(own, widest, strict=False):
        times, rest = divmod(len(wanted), max(1, len(run)))
        runs += [run] * times + [run[:rest]]
    return tuple(filter(None, runs))


def layouts_of(region: Region, weights: Mapping[str, Weight]) -> dict[str, Layout]:
    """By module: those whose wiring needs to know which channels a rank has."""
    layouts = {site: (by_rank, extent(by_rank)) for site, by_rank in region.norms.items()}
    for name, split in region.styled("column", "row", "gathered", "embedding").items():
        size = weights[name].shape[split.axis]
        has_repeats = sum(map(total_length, split.ranges)) > size
        if region.full_width or split.style in ("gathered", "embedding") or (split.style == "row" and has_repeats):
            layouts[owner_of(name)] = split.ranges, size
    return layouts


def index_maps(layout: Layout, rank: int) -> IndexMaps:
    by_rank, size = layout
    indices = indices_of(by_rank[rank])
    order = torch.arange(len(indices))
    first = torch.full((size,), len(indices)).scatter_reduce(0, indices, order, "amin")
    is_held = first < len(indices)
    counts = (first[indices] == order) & ~torch.isin(indices, indices_of(sum(by_rank[:rank], ())))
    return IndexMaps(indices.int(), counts, (first * is_held).int(), is_held)


def wire_alike(
    modules: Mapping[str, nn.Module], region: Region, places: Mapping[str, IndexMaps], reduce: Reduce
) -> None:
    """For a padded region. It never learns the rank, so one trace of the module serves them all."""
    wire(modules, Region({}, region.attributes), {}, 0, reduce)
    for site in region.norms:
        statistics_by(_ShardHooks(site, places[site], region.full_width, reduce).mean).around(modules[site])
    for name, split in region.styled("column", "row", "gathered", "embedding").items():
        site = owner_of(name)
        if split.style == "row":
            modules[site].register_forward_hook(partial(_add_up, site, reduce), prepend=True)
        if site not in places:
            continue
        hooks = _ShardHooks(site, places[site], region.full_width, reduce)
        if split.style == "embedding":
            Intercept({functional.embedding: hooks.look_up}).around(modules[site])
        elif split.style == "gathered":
            modules[site].register_forward_hook(hooks.gather, prepend=True)
        elif split.style == "row":
            modules[site].register_forward_pre_hook(hooks.narrow)
        elif region.full_width:
            modules[site].register_forward_hook(hooks.widen, prepend=True)


def _add_up(site: str, reduce: Reduce, _module: nn.Module, _args: Any, output: Any) -> Any:
    return (reduce(output[0], site), *output[1:]) if isinstance(output, tuple) else reduce(output, site)


class _ShardHooks:
    def __init__(self, site: str, places: IndexMaps, full_width: bool, reduce: Reduce) -> None:
        self._site, self._places, self._full_width, self._reduce = site, places, full_width, reduce

    def widen(self, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        return torch.where(self._places.is_held, output.index_select(-1, self._places.positions), 0)

    def narrow(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if (axis := channel_axis(module)) == -1:
            return self._counted(args[0]), *args[1:]
        return self._counted(args[0].transpose(axis, -1)).transpose(axis, -1), *args[1:]

    def gather(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._reduce(self.widen(module, args, torch.where(self._places.counts, output, 0)), self._site)

    def look_up(self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
        _, counts, positions, is_held = self._places
        own = positions.index_select(0, input.flatten()).view(input.shape)  # refuses an id outside the whole table
        vectors = functional.embedding(own, weight, **options)
        return self._reduce(torch.where((is_held[input] & counts[own]).unsqueeze(-1), vectors, 0), self._site)

    def mean(self, x: Tensor) -> Tensor:
        exact = self._counted(x.float() if x.itemsize < 4 else x)
        return self._reduce(exact.sum(-1, keepdim=True) / len(self._places.positions), self._site, True).to(x.dtype)

    def _counted(self, x: Tensor) -> Tensor:
        width = len(self._places.positions if self._full_width else self._places.indices)
        if x.shape[-1] != width:
            raise ValueError(f"{self._site} takes {width} channels, not {x.shape[-1]}")
        own = x.index_select(-1, self._places.indices) if self._full_width else x
        return torch.where(self._places.counts, own, 0)
