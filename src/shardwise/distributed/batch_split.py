"""Dividing a batch among replicas."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import shard_batch

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup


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


def split_rows(batch: Any, replicas: "AxisGroup", unit: int = 1) -> Any:
    """Each replica gets a multiple of `unit` rows."""
    rows = count_rows(batch)
    if replicas.size == 1:
        return _mapped(batch, lambda each: each)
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
    if rows < replicas.size:
        raise InvalidArgument(
            f"The batch has {rows} rows, too few for dp={replicas.size}. Drop such a batch, or give it to the model "
            "as it is on every rank."
        )
    size, longer = divmod(rows // unit, replicas.size)
    sizes = tuple((size + (each < longer)) * unit for each in range(replicas.size))
    kinds: list[Any] = []
    _mapped(batch, kinds.append)
    if any(isinstance(each, Tensor) for each in kinds):  # lists stay whole, as the tensors beside them seem to be
        return _mapped(batch, lambda each: shard_batch(each, replicas, sizes) if isinstance(each, Tensor) else each)
    start = sum(sizes[: replicas.index])
    return _mapped(batch, lambda each: each[start : start + sizes[replicas.index]])


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, str | bytes) for each in value)


def _mapped(batch: Any, change: Callable[[Any], Any], is_entry: bool = False) -> Any:
    """Over the entries that have several rows."""
    is_array = isinstance(batch, Tensor | np.ndarray) and batch.ndim
    if is_array or _is_texts(batch) or (is_entry and isinstance(batch, list)):
        return change(batch) if len(batch) > 1 else batch
    if isinstance(batch, Mapping):
        return {key: _mapped(value, change, is_entry=True) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([_mapped(value, change) for value in batch])
    return batch
