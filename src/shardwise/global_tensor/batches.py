"""Making GlobalTensors of a batch's tensors."""

import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.global_tensor.collectives import average_gradient
from shardwise.global_tensor.fallback import Gathered, full_tensor, known_whole
from shardwise.global_tensor.op_call import STRIDES, NoRule, own_rows
from shardwise.global_tensor.patches import watch_collectives, watch_functions
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.tensor import GlobalTensor, Unwrapped, from_local, map_tensors, placement_of, to_local
from shardwise.global_tensor.torch_ops import bytes_of

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup


def shard_batch(batch: Tensor, replicas: "AxisGroup", sizes: tuple[int, ...]) -> Any:
    """This replica's rows. It keeps the whole too, so that reading it needs no other rank."""
    watch_functions()
    watch_collectives(replicas)
    rows, batch = BatchShard(replicas, 0, sizes), full_tensor(batch)
    if batch.requires_grad:
        return from_local(rows.take(average_gradient(replicas, batch)), rows)
    with torch.inference_mode(False):  # so that changes to them are counted
        own = rows.take(batch).clone()
        known = vars(own)["_known_whole"] = Gathered.of(own, batch.clone())
    STRIDES.note(own, known.whole)
    return from_local(own, rows)


def sampled(tensor: Tensor) -> tuple[Tensor, bool]:
    """Values that need no other rank, and whether they are a batch's that every replica should have."""
    if not isinstance(tensor, GlobalTensor):
        return tensor, False
    with Unwrapped(tensor):
        known = known_whole(tensor)
        return (known.whole, True) if known else (tensor.view_as(tensor), False)


def batch_shard_in(values: Any) -> BatchShard | None:
    """The placement of the first tensor that has a batch's rows."""
    return next((each for each in map(placement_of, tree_leaves(values)) if type(each) is BatchShard), None)


def as_local_batch(values: Any, rows: int, copies: int = 1) -> Any:
    """The tensors that have this many rows get the placement of a local batch."""
    watch_functions()

    def marked(tensor: Tensor) -> Any:
        has_rows = tensor.ndim and len(tensor) == rows and tensor.layout == torch.strided and not tensor.is_nested
        is_other = isinstance(tensor, GlobalTensor) and placement_of(tensor) and not batch_shard_in(tensor)
        if not has_rows or not (type(tensor) is Tensor or is_other):
            return tensor
        return from_local(to_local(full_tensor(tensor)), BatchShard(None, 0, (rows,), copies))

    return tree_map_only(Tensor, marked, values)


def checksum(values: Any) -> list[Any]:
    """Equal on replicas that were given the same tensors."""
    tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided]
    return [zlib.crc32(bytes_of(full_tensor(each))) for each in tensors]


def by_rows(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is known to treat each row of its tensors alone, whatever operations it uses."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        rows = batch_shard_in(args[:1])
        if rows is None or rows.axis:
            return forward(*args, **kwargs)
        try:
            with Unwrapped(args, kwargs):
                own = map_tensors(
                    (args, kwargs), lambda each: to_local(own_rows(each, each.ndim, rows, broadcasts=False))
                )
        except NoRule:
            return forward(*args, **kwargs)
        return map_tensors(forward(*own[0], **own[1]), lambda each: from_local(each, rows))

    return run
