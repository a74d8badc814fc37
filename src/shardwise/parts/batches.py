"""Making parts of a batch's tensors, and whole tensors of parts."""

import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.parts.adjoints import averaged
from shardwise.parts.calls import NoRule, own_rows
from shardwise.parts.fallback import Gathered, known_whole, whole
from shardwise.parts.marks import Part, Unmarked, local, mapped, mark, placement
from shardwise.parts.patches import watch_collectives, watch_functions
from shardwise.parts.placements import Rows

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup


def divided(batch: Tensor, replicas: "AxisGroup", sizes: tuple[int, ...]) -> Any:
    """This replica's rows. It keeps the whole too, so that reading it needs no other rank."""
    watch_functions()
    watch_collectives(replicas)
    rows, batch = Rows(replicas, 0, sizes), whole(batch)
    if batch.requires_grad:
        return mark(rows.take(averaged(replicas, batch)), rows)
    with torch.inference_mode(False):  # so that changes to them are counted
        own = rows.take(batch).clone()
        vars(own)["_known_whole"] = Gathered.of(own, batch.clone())
    return mark(own, rows)


def sampled(tensor: Tensor) -> tuple[Tensor, bool]:
    """Values that need no other rank, and whether they are a batch's that every replica should have."""
    if not isinstance(tensor, Part):
        return tensor, False
    with Unmarked(tensor):
        known = known_whole(tensor)
        return (known.whole, True) if known else (tensor.view_as(tensor), False)


def rows_in(values: Any) -> Rows | None:
    """The placement of the first tensor that has a batch's rows."""
    return next((each for each in map(placement, tree_leaves(values)) if type(each) is Rows), None)


def as_piece(values: Any, rows: int, copies: int = 1) -> Any:
    """With the tensors that have this many rows marked as a piece of a batch."""
    watch_functions()

    def marked(tensor: Tensor) -> Any:
        has_rows = tensor.ndim and len(tensor) == rows and tensor.layout == torch.strided and not tensor.is_nested
        is_plain = type(tensor) is Tensor or (isinstance(tensor, Part) and placement(tensor) and not rows_in(tensor))
        return mark(local(whole(tensor)), Rows(None, 0, (rows,), copies)) if has_rows and is_plain else tensor

    return tree_map_only(Tensor, marked, values)


def checksum(values: Any) -> list[Any]:
    """Equal on replicas that were given the same tensors."""
    tensors = [whole(each) for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided]
    flat = (each.detach().cpu().contiguous().view(-1) for each in tensors)
    return [zlib.crc32(each.clone().view(torch.uint8).numpy().data) for each in flat]


def by_rows(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is known to treat each row of its tensors alone, whatever operations it uses."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        rows = rows_in(args[:1])
        if rows is None or rows.axis:
            return forward(*args, **kwargs)
        try:
            with Unmarked(args, kwargs):
                own = mapped((args, kwargs), lambda each: local(own_rows(each, each.ndim, rows, broadcasts=False)))
        except NoRule:
            return forward(*args, **kwargs)
        return mapped(forward(*own[0], **own[1]), lambda each: mark(each, rows))

    return run
