"""Noticing that the ranks of a replica were given different inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import GlobalTensor
from shardwise.global_tensor.batches import sampled


class Sample(NamedTuple):
    shape: tuple[int, ...]
    values: Any
    is_whole_batch: bool  # one that `split_batch` divided


Samples = dict[str, Sample]
_SIZE = 64
_DATA = ("_values", "_features", "_embeds", "labels")
_ROUNDING = 0.02  # of the largest value


def samples_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Samples:
    """A cache differs by rank, so floats count only if they come first or have the name of data."""
    named: dict[str, Any] = {}
    for index, each in enumerate(args):
        named |= each if isinstance(each, Mapping) and not index else {f"argument {index}": each}
    tensors = [
        (str(name), *sampled(each))
        for name, each in {**named, **kwargs}.items()
        if type(each) in (Tensor, GlobalTensor)
        and each.layout == torch.strided
        and not each.is_nested
        and not each.is_complex()
    ]
    return {
        name: Sample(tuple(each.shape), _sample(each.detach()), is_whole_batch)
        for index, (name, each, is_whole_batch) in enumerate(tensors)
        if not index or not each.is_floating_point() or name.endswith(_DATA)
    }


def check_alike(by_rank: list[Samples], kind: str = "Ranks") -> None:
    first = by_rank[0]
    for rank, other in enumerate(by_rank[1:], 1):
        for name in sorted(first.keys() & other.keys()):
            if first[name][0] != other[name][0] or not _agree(first[name][1], other[name][1]):
                raise InvalidArgument(
                    f"{kind} 0 and {rank} got different values for {name}, but they compute one result together. "
                    "Give them the same batch: seed all ranks alike before shuffling or augmenting, as with "
                    "transformers.set_seed(0), and divide it only by mesh.split_batch or mesh.dp_rank."
                )


def _sample(tensor: Tensor) -> Any:
    size = tensor.numel()
    places = np.arange(min(size, _SIZE)) * 2654435761 % max(size, 1)  # a prime, so that no column is favoured
    values = tensor[np.unravel_index(places, tensor.shape)] if tensor.ndim and size else tensor
    if tensor.is_floating_point():
        return values.cpu().double().nan_to_num(0, 0, 0).numpy()
    return values.tolist(), int(tensor.sum()) if tensor.dtype == torch.int64 else None  # another dtype would be copied


def _agree(first: Any, other: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.abs(first - other).max(initial=0) <= _ROUNDING * np.abs(first).max(initial=0))
    return type(first) is type(other) and bool(first == other)
