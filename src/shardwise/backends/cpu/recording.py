"""Recording what a model's own code does in one step: its torch operations, and its calls of our kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shardwise.backends.host_reads import HostReads

_ALIGNMENT = 64
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(eq=False)
class Buffer:
    """The storage of a tensor that the step made."""

    size: int
    first_use: int
    last_use: int
    offset: int = 0


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, memory: dict[torch.dtype, Tensor]) -> Tensor:
        return memory[self.dtype].as_strided(
            self.shape, self.strides, self.buffer.offset // self.dtype.itemsize + self.offset
        )


class Entry(NamedTuple):
    """Tensors from before the step, such as weights, stand for themselves."""

    function: Any  # an operation of torch's, or else an `Emit`
    args: Any
    kwargs: Any
    results: Any  # None for an `Emit`


class Recording(HostReads):
    """It holds none of the step's tensors. `found` says that the step cannot be replayed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.entries: list[Entry] = []
        self._buffers: list[Buffer] = []
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(func, types, args, kwargs)
        if self.found or func.is_view:
            return results
        kwargs = kwargs or {}
        storages = [each.untyped_storage() for each in _tensors(results)]
        given = {id(each.untyped_storage()) for each in _tensors([*args, *kwargs.values()])}
        new = [each for each in storages if id(each) not in given]
        for storage in new:
            self._buffers.append(buffer := Buffer(storage.nbytes(), len(self.entries), len(self.entries)))
            self._by_storage[storage] = buffer
        if func._schema.is_mutable:  # a write to an older tensor is state, and one that resizes moves its buffer
            sizes = [buffer and buffer.size for buffer in map(self._by_storage.get, storages)]
            self.found |= not storages or sizes != [each.nbytes() for each in storages]
            self.found |= torch.Tag.inplace_view in func.tags and func.overloadpacket.__name__ == "set_"
        is_work = bool(new or func._schema.is_mutable) and torch.Tag.inplace_view not in func.tags
        if is_work and func.overloadpacket.__name__ not in _UNFILLED:
            options = {name: self.view_of(each) for name, each in kwargs.items()}
            self.entries.append(Entry(func, self.view_of(args), options, self.view_of(results)))
        return results

    def add_kernel(self, emit: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        self.entries.append(Entry(emit, self.view_of(tensors), {}, None))

    def view_of(self, value: Any) -> Any:
        """Counts as a use at the present point."""
        if isinstance(value, list | tuple):
            return [self.view_of(each) for each in value]
        with torch._C.DisableTorchFunction():
            if not _has_storage(value) or (buffer := self._by_storage.get(value.untyped_storage())) is None:
                return value
            buffer.last_use = len(self.entries)
            self.found |= value.is_conj() or value.is_neg()  # which are no part of a view's layout
            return View(buffer, value.dtype, tuple(value.shape), value.stride(), value.storage_offset())

    def place_buffers(self) -> int:
        """Each goes in the first gap between those that are still in use. Returns the bytes that all need."""
        live, total = list[Buffer](), 0
        for buffer in self._buffers:
            live = sorted((each for each in live if each.last_use >= buffer.first_use), key=lambda each: each.offset)
            for each in live:
                if buffer.offset + buffer.size <= each.offset:
                    break
                buffer.offset = max(buffer.offset, _aligned(each.offset + each.size))
            live.append(buffer)
            total = max(total, _aligned(buffer.offset + buffer.size))
        return total


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _has_storage(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif _has_storage(value):
        yield value
