"""Quantized matrices with the same inputs, as one matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.quantization.codes import Blocks
from shardwise.quantization.tensors import Arrangement, QuantizedTensor
from shardwise.sharding.ranges import Ranges, runs_of
from shardwise.tensors.sources import indices_of, whole


def join_rows(parts: Sequence[object], interleaved: bool = False) -> QuantizedTensor | None:
    """None unless all are quantized in one format and in the same groups. `interleaved`, their rows take turns."""
    quantized = [each for each in parts if isinstance(each, QuantizedTensor)]
    layouts = {(each.quant_format, each.shape[1], each.input_scales_key) for each in quantized}
    if len(quantized) < len(parts) or len(layouts) != 1:
        return None
    first, *others = (each.arrange(whole(each.shape)[1]) for each in quantized)
    if not all(
        np.array_equal(each.order, first.order) and np.array_equal(each.groups, first.groups) for each in others
    ):
        return None
    return _JoinedRows(quantized, interleaved) if others else quantized[0]


class _JoinedRows(QuantizedTensor):
    def __init__(self, parts: Sequence[QuantizedTensor], interleaved: bool) -> None:
        self._parts, self._interleaved, self.quant_format = parts, interleaved, parts[0].quant_format
        self._starts = np.cumsum([0, *(each.shape[0] for each in parts)])
        self.shape = int(self._starts[-1]), parts[0].shape[1]

    @property
    def input_scales_key(self) -> object:
        return self._parts[0].input_scales_key

    def arrange(self, columns: Ranges) -> Arrangement:
        return self._parts[0].arrange(columns)

    def read_blocks(self, rows: Ranges, arrangement: Arrangement) -> Blocks:
        wanted = indices_of(rows)
        if self._interleaved:
            own, part_of = np.divmod(wanted, len(self._parts))
        else:
            part_of = np.searchsorted(self._starts, wanted, "right") - 1
            own = wanted - self._starts[part_of]
        pieces: list[Blocks] = [
            self._parts[part].read_blocks(runs_of(own[part_of == part].tolist()), arrangement)
            for part in np.unique(part_of).tolist() or [0]
        ]
        if len(pieces) == 1:
            return pieces[0]
        places = np.argsort(np.argsort(part_of, kind="stable"))
        planes = self.quant_format.planes
        joined: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in pieces]) for name in planes}
        return pieces[0]._replace(**{name: values[places] for name, values in joined.items()})
