"""Rules for indexing."""

from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.checks import check_same_op
from shardwise.global_tensor.op_call import NoRule, OpCall, Rule, own_rows
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.tensor import from_local, placement_of
from shardwise.global_tensor.torch_ops import index_entries, local_index


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool


def _is_everything(entry: Any) -> bool:
    return entry is ... or (type(entry) is slice and entry == slice(None))


def _keeping_rows(call: OpCall) -> tuple[tuple[Any, ...], BatchShard]:
    """An index that takes all the rows, and where they then lie."""
    x, rows, index = call.x, call.placement, index_entries(call.args[1])
    if call.args[0] is not x or any(_is_mask(each) or type(each) is bool or placement_of(each) for each in index):
        raise NoRule
    if (found := local_index(index, x.ndim, {rows.axis: rows.size})) is None:
        raise NoRule
    return found[0], rows.on(found[1][rows.axis])


def _by_mask(call: OpCall) -> tuple[Tensor, Tensor] | None:
    """This replica's shard of the tensor and of a mask over its first axes, if that is the index."""
    target, index, rows = call.args[0], index_entries(call.args[1]), call.placement
    if not index or not _is_mask(mask := index[0]) or not mask.ndim or not all(map(_is_everything, index[1:])):
        return None
    if rows.axis:
        raise NoRule
    return own_rows(target, target.ndim, rows, broadcasts=False), own_rows(mask, mask.ndim, rows, broadcasts=False)


def _get(call: OpCall) -> Any:
    rows = call.placement
    if found := _by_mask(call):
        picked = found[0][found[1]]
        check_same_op(rows.groups, "indexing by a mask", rows.whole_shape(call.x.shape))
        sizes = rows.group.gather_objects(len(picked)) if rows.group else [len(picked)]
        if rows.group and sum(sizes) < 2:  # one row could be taken for an axis to broadcast
            raise NoRule
        return from_local(picked, rows.resized(0, sizes))
    table, index = call.args[0], index_entries(call.args[1])
    if table is not call.x and index[0] is call.x and all(map(_is_everything, index[1:])):
        return from_local(call.run(), rows)
    entries, moved = _keeping_rows(call)
    return from_local(table[entries], moved)


def _set(call: OpCall) -> None:
    target, value = call.args[0], call.args[2]
    if target is not call.x:
        raise NoRule
    if found := _by_mask(call):
        if isinstance(value, Tensor) and (placement_of(value) or value.ndim > target.ndim - found[1].ndim):
            raise NoRule
        target[found[1]] = value
        return
    entries, moved = _keeping_rows(call)
    if isinstance(value, Tensor):
        value = own_rows(value, target[entries].ndim - moved.axis, moved)
    elif not isinstance(value, int | float):
        raise NoRule
    target[entries] = value


RULES: dict[str, Rule] = {"__getitem__": _get, "__setitem__": _set}
