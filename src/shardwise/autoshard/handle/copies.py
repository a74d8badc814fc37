"""The weights and attributes that were read from a handle. They are copies, so edits must be sent to the ranks."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.autoshard.modules.state import PLAIN
from shardwise.autoshard.protocol.serialization import Packer


class Copy:
    def __init__(self, path: str, name: str, read: Callable[[str, str], Any]) -> None:
        self.path, self.name, self.value = path, name, read(path, name)
        self._unshared = self._holders()
        self.note_contents()

    def note_contents(self) -> None:
        self._contents = self.value.detach().clone() if _is_dense(self.value) else Packer().pack(self.value)

    def had(self, value: Any) -> bool:
        """Whether that is what it last was on the ranks. Contents are compared, since `.data` counts no versions."""
        if not isinstance(before := self._contents, Tensor):
            return Packer().pack(value) == before
        if not _is_dense(value) or (value.shape, value.dtype) != (before.shape, before.dtype):
            return False
        return torch.equal(before, value) or torch.equal(_bytes(before), _bytes(value))  # the second is for NaNs

    @property
    def is_dropped(self) -> bool:
        """Whether the user can no longer reach it. A container's items could always outlive it."""
        return _is_dense(self.value) and self._holders() == self._unshared

    def _holders(self) -> tuple[int, int]:
        if not _is_dense(self.value):
            return 0, 0
        return sys.getrefcount(self.value), torch._C._storage_Use_Count(self.value.untyped_storage()._cdata)


class Copies:
    def __init__(self) -> None:
        self._copies: list[Copy] = []

    def hand_out(self, copy: Copy) -> Any:
        if isinstance(copy.value, PLAIN):
            return copy.value
        earlier = [each for each in self._copies if (each.path, each.name) == (copy.path, copy.name)]
        if earlier and earlier[-1].had(copy.value):
            return earlier[-1].value
        self._copies = [each for each in self._copies if each not in earlier[:-1] or _is_dense(each.value)] + [copy]
        return copy.value

    def next_edited(self) -> Copy | None:
        for copy in list(self._copies):
            is_dropped = copy.is_dropped  # first, or another thread could edit it and let go in between
            if not copy.had(copy.value):
                return copy
            if is_dropped:
                self._copies.remove(copy)
        return None


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
