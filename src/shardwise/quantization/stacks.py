"""A layer's experts, quantized and stored in one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise.quantization.tensors import GroupedTensor
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array


@dataclass(frozen=True, eq=False)
class QuantizedStack:
    """A catalog's entry, under the name and with the shape that the stack has when it is not quantized."""

    shape: tuple[int, ...]
    dtype: str
    path: Path
    expert: Callable[[int, bool], GroupedTensor]  # takes the first and the last argument of `part`

    def part(self, index: int, rows: range, transposed: bool = False) -> GroupedTensor:
        """Some outputs of one expert. A `transposed` stack is [experts, inputs, outputs], but its parts never are."""
        return self.expert(index, transposed).only(rows)

    def read(self, selection: Sequence[Ranges]) -> Array:
        raise NotImplementedError("only its parts can be read")
