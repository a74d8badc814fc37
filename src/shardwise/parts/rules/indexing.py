"""Rules for indexing."""

from typing import Any

import torch
from torch import Tensor

from shardwise.parts.agreement import agree
from shardwise.parts.calls import Call, NoRule, Rule, own_rows
from shardwise.parts.marks import mark, placement
from shardwise.parts.placements import Rows


def _entries(call: Call) -> list[Any]:
    given = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    return [int(each) if _is_one_number(each) else each for each in given]


def _is_one_number(entry: Any) -> bool:
    return isinstance(entry, Tensor) and not entry.ndim and entry.dtype == torch.int64


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool


def _is_everything(entry: Any) -> bool:
    return entry is ... or (type(entry) is slice and entry == slice(None))


def _keeping_rows(call: Call) -> tuple[tuple[Any, ...], Rows]:
    """An index that takes all the rows, and where they then lie."""
    x, rows, index = call.x, call.held, _entries(call)
    if call.args[0] is not x or any(_is_mask(each) or type(each) is bool or placement(each) for each in index):
        raise NoRule
    gaps = [at for at, each in enumerate(index) if each is ...]
    missing = x.ndim - sum(each is not None and each is not ... for each in index)
    if missing < 0 or len(gaps) > 1:
        raise NoRule
    gap = gaps[0] if gaps else len(index)
    index[gap : gap + 1] = [slice(None)] * missing
    place = [at for at, each in enumerate(index) if each is not None][rows.axis]
    if type(index[place]) is not slice or range(rows.size)[index[place]] != range(rows.size):
        raise NoRule
    # Lists and tensors of indices stay in place only if they are neighbours.
    listed = [at for at, each in enumerate(index) if not (each is None or type(each) in (int, slice))]
    if listed and (listed[0] < place or listed[-1] - listed[0] >= len(listed)):
        raise NoRule
    index[place] = slice(None)
    return tuple(index), rows.on(sum(type(each) is not int for each in index[:place]))


def _by_mask(call: Call) -> tuple[Tensor, Tensor] | None:
    """This replica's part of the tensor and of a mask over its first axes, if that is the index."""
    target, index, rows = call.args[0], _entries(call), call.held
    if not index or not _is_mask(mask := index[0]) or not mask.ndim or not all(map(_is_everything, index[1:])):
        return None
    if rows.axis:
        raise NoRule
    return own_rows(target, target.ndim, rows, broadcasts=False), own_rows(mask, mask.ndim, rows, broadcasts=False)


def _get(call: Call) -> Any:
    rows = call.held
    if found := _by_mask(call):
        picked = found[0][found[1]]
        agree(rows.lines, "indexing by a mask", rows.whole_shape(call.x.shape))
        sizes = rows.line.gather_objects(len(picked)) if rows.line else [len(picked)]
        if rows.line and sum(sizes) < 2:  # one row could be taken for an axis to broadcast
            raise NoRule
        return mark(picked, rows.resized(0, sizes))
    table, index = call.args[0], _entries(call)
    if table is not call.x and index[0] is call.x and all(map(_is_everything, index[1:])):
        return mark(call.run(), rows)
    entries, moved = _keeping_rows(call)
    return mark(table[entries], moved)


def _set(call: Call) -> None:
    target, value = call.args[0], call.args[2]
    if target is not call.x:
        raise NoRule
    if found := _by_mask(call):
        if isinstance(value, Tensor) and (placement(value) or value.ndim > target.ndim - found[1].ndim):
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
