"""Taking a rank's ranges out of a tensor, and putting them back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.global_tensor.collectives import local_map
from shardwise.sharding.ranges import Ranges, spans_of


def indices_of(ranges: Ranges) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in ranges or [range(0)]])


def take(tensor: Tensor, axis: int, ranges: Ranges) -> Tensor:
    if len(ranges) == 1:
        return tensor.narrow(axis, ranges[0].start, len(ranges[0]))
    return tensor.index_select(axis, indices_of(ranges).to(tensor.device))


def select(tensor: Tensor, selection: Sequence[Ranges]) -> Tensor:
    for axis, ranges in enumerate(selection):
        tensor = take(tensor, axis, ranges)
    return tensor


def widen(tensor: Tensor, axis: int, ranges: Ranges, size: int) -> Tensor:
    """The reverse of `take`, with zeros elsewhere."""
    whole: Tensor = local_map(lambda own: _widened(own, axis, ranges, size), tensor)
    return whole


def _widened(tensor: Tensor, axis: int, ranges: Ranges, size: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = size
    whole = tensor.new_zeros(shape)
    if len(ranges) == 1:
        take(whole, axis, ranges).copy_(tensor)
        return whole
    return whole.index_copy_(axis, indices_of(ranges).to(tensor.device), tensor)


def without_repeats(shard: Tensor, axis: int, by_rank: tuple[Ranges, ...], rank: int) -> tuple[Tensor, Ranges]:
    """What no earlier rank holds too, and its ranges in the whole axis. Over the ranks, each value then comes once."""
    spans = spans_of(by_rank, rank)
    if len(first := [each for each in spans if each.is_first]) == len(spans):
        return shard, by_rank[rank]
    local = tuple(range(each.local_start, each.local_start + each.length) for each in first)
    return take(shard, axis, local), tuple(range(each.start, each.start + each.length) for each in first)


def as_summand(shard: Tensor, axis: int, by_rank: tuple[Ranges, ...], rank: int, size: int) -> Tensor:
    """Pads a shard with zeros, so that an all-reduce gathers the whole tensor however the ranks' ranges lie."""
    values, ranges = without_repeats(shard, axis, by_rank, rank)
    return widen(values, axis, ranges, size)


def count_holders(by_rank: Sequence[Ranges], size: int) -> Tensor:
    """How many ranks hold each index."""
    return torch.cat([indices_of(ranges) for ranges in by_rank]).bincount(minlength=size)
