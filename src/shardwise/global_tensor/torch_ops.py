"""Facts about torch's functions, for every tensor class and mode of ours that follows them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# They depend on neither a tensor's values nor its sizes, so a shard answers for the whole.
METADATA = {
    *("dtype", "device", "layout", "ndim", "dim", "itemsize", "element_size", "is_floating_point", "is_complex"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_leaf", "new_zeros", "new_ones", "new_empty"),
}


def name_of(func: Any) -> str:
    """Of a torch function or a tensor's property."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def has_pointwise_tag(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def permuted_axes(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    """Which axis of the first argument each axis of the result is."""
    named = torch.empty(list(range(args[0].ndim)), device="meta")  # its sizes name the axes
    return list(func(named, *args[1:], **kwargs).shape)


def index_entries(index: Any) -> list[Any]:
    def is_one_number(entry: Any) -> bool:
        return isinstance(entry, Tensor) and not entry.ndim and entry.dtype == torch.int64

    return [int(each) if is_one_number(each) else each for each in (index if isinstance(index, tuple) else (index,))]


def local_index(entries: list[Any], ndim: int, sharded: Mapping[int, int]) -> tuple[Any, dict[int, int]] | None:
    """An index for a shard, and where each sharded axis then lies. None unless it takes all of those axes.

    `sharded` has their whole sizes. No entry may be a mask.
    """
    gaps = [at for at, each in enumerate(entries) if each is ...]
    missing = ndim - sum(each is not None and each is not ... for each in entries)
    if missing < 0 or len(gaps) > 1:
        return None
    gap = gaps[0] if gaps else len(entries)
    index = [*entries[:gap], *[slice(None)] * missing, *entries[gap + 1 :]]
    places, moved = [at for at, each in enumerate(index) if each is not None], {}
    listed = [at for at in places if type(index[at]) not in (int, slice)]
    for axis, size in sharded.items():
        place = places[axis]
        if type(index[place]) is not slice or range(size)[index[place]] != range(size):
            return None
        # Lists and tensors of indices stay in place only if they are neighbours.
        if listed and (listed[0] < place or listed[-1] - listed[0] >= len(listed)):
            return None
        index[place], moved[axis] = slice(None), sum(type(each) is not int for each in index[:place])
    return tuple(index), moved


def bytes_of(tensor: Tensor) -> memoryview:
    """Its own memory, if it is a contiguous CPU tensor."""
    dense = tensor.detach().resolve_conj().cpu().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
