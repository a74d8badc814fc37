"""Reading and writing one of a layer's recurrent states, wherever its parts lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.backends.state_cache import StateCache
from shardwise.tensors.dtypes import Array
from shardwise.tensors.gather import Patch, Selection, patches
from shardwise.tensors.sources import indices_of, whole


class StateTransfer(NamedTuple):
    """A question to the ranks."""

    layer: int
    name: str
    slot: int
    written: Array | None = None  # the whole state; None to read it


@dataclass(frozen=True)
class HeldState:
    state: StateCache
    sizes: Sequence[int]  # of the whole
    held: Selection

    def transfer(self, asked: StateTransfer) -> list[Patch]:
        if (values := asked.written) is None:
            return patches(self.held, whole(self.sizes), self.state.read(asked.slot).__getitem__)
        for axis, ranges in enumerate(self.held):
            values = values.take(indices_of(ranges), axis)
        self.state.write(asked.slot, values)
        return []
