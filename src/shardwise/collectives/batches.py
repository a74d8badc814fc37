"""Dividing a batch among replicas."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from shardwise.errors import InvalidArgument


def row_counts(batch: Any, name: str = "The batch") -> Iterator[tuple[str, int]]:
    """Of each entry that has rows. A list among a dict's values is one, such as texts or each image's labels."""
    if isinstance(batch, Tensor | np.ndarray):
        yield from [(name, len(batch))] if batch.ndim else []
    elif _is_texts(batch):
        yield name, len(batch)
    elif isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from [(key, len(value))] if isinstance(value, list) else row_counts(value, key)
    elif isinstance(batch, list | tuple):
        for index, value in enumerate(batch):
            yield from row_counts(value, f"Item {index}")


def count_rows(batch: Any) -> int:
    return max((rows for _, rows in row_counts(batch)), default=0)


def part_of(batch: Any, replica: int, replicas: int, unit: int = 1) -> Any:
    """Each part has a multiple of `unit` rows."""
    rows = count_rows(batch)
    if replicas == 1:
        return _take(batch, slice(None))
    if isinstance(batch, list) and batch and all(isinstance(each, Mapping | list | tuple) for each in batch):
        raise InvalidArgument(
            "The items of this list may be examples or collated parts, so the batch cannot be divided. Collate "
            "examples first, or take batch[mesh.dp_rank :: mesh.dp]. For parts, give tuple(batch)."
        )
    for name, count in row_counts(batch):
        if count not in (1, rows):  # one row is broadcast, as position_ids often are
            raise InvalidArgument(
                f"{name} has {count} rows and another entry has {rows}, so the batch cannot be divided. "
                "Divide the examples by mesh.dp_rank before they are collated."
            )
    if rows < replicas:
        raise InvalidArgument(
            f"The batch has {rows} rows, too few for dp={replicas}. Drop such a batch, or give its rows to "
            "train.forward_backward, where a replica may have none."
        )
    size, longer = divmod(rows // unit, replicas)
    start = replica * size + min(replica, longer)
    return _take(batch, slice(start * unit, (start + size + (replica < longer)) * unit))


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, str | bytes) for each in value)


def _take(batch: Any, rows: slice, is_entry: bool = False) -> Any:
    is_array = isinstance(batch, Tensor | np.ndarray) and batch.ndim
    if is_array or _is_texts(batch) or (is_entry and isinstance(batch, list)):
        return batch[rows] if len(batch) > 1 else batch
    if isinstance(batch, Mapping):
        return {key: _take(value, rows, is_entry=True) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([_take(value, rows) for value in batch])
    return batch
