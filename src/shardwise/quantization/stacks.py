"""A layer's experts, quantized and stored in one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.tensors import GroupedTensor, QuantizedTensor
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import indices_of


@dataclass(frozen=True, eq=False)
class QuantizedStack:
    """A catalog's entry, under the name and with the shape that the stack has when it is not quantized."""

    shape: tuple[int, ...]
    dtype: str
    path: Path
    expert: Callable[[int, bool], QuantizedTensor]  # takes the first and the last argument of `part`
    is_transposed: bool | None = None  # where that is known: it is then laid out as in transformers' module

    @staticmethod
    def of(matrices: Sequence[QuantizedTensor], is_transposed: bool, path: Path = Path()) -> "QuantizedStack":
        shape = len(matrices), *matrices[0].shape[:: -1 if is_transposed else 1]
        return QuantizedStack(shape, matrices[0].quant_format.kind, path, partial(_chosen, matrices), is_transposed)

    def part(self, index: int, rows: range, transposed: bool = False) -> GroupedTensor:
        """Some outputs of one expert. A `transposed` stack is [experts, inputs, outputs], but its parts never are."""
        matrix = self.expert(index, transposed)
        assert isinstance(matrix, GroupedTensor)
        return matrix.only(rows)

    def read(self, selection: Sequence[Ranges]) -> Array:
        """Dequantized, as float32."""
        if (is_transposed := self.is_transposed) is None:
            raise ShardwiseError(f"{self.path} has quantized experts in a layout that this model cannot take.")
        values = np.empty(list(map(total_length, selection)), np.float32)
        for target, index in zip(values, indices_of(selection[0]).tolist(), strict=True):
            matrix = self.expert(index, is_transposed)
            target[:] = matrix.read(selection[:0:-1]).T if is_transposed else matrix.read(selection[1:])
        return values


def _chosen(matrices: Sequence[QuantizedTensor], index: int, _transposed: bool) -> QuantizedTensor:
    return matrices[index]
