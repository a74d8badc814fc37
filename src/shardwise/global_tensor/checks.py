"""Checks before a collective that an operation causes, since only some ranks may have come to it."""

import os
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from shardwise.errors import ShardwiseError
from shardwise.host import Host

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup

_ALWAYS_AFFORDABLE = 1 << 26  # bytes


class _Notice:
    """A rank that unpickles it was in another exchange, and so learns of the mismatch too."""

    def __init__(self, operation: str) -> None:
        self._operation = operation

    def __reduce__(self) -> Any:
        return _refuse, (self._operation,)


def check_same_op(groups: Sequence["AxisGroup"], operation: str, shape: Sequence[int] | None = None) -> None:
    """Raises unless the groups' other ranks have come to the same operation."""
    operation += "" if shape is None else f" of a {list(shape)} tensor"
    message = pickle.dumps(_Notice(operation))
    for group in groups:
        if any(each != message for each in group.cpu_group.all_gather(message)):
            _refuse(operation)


def check_affordable(groups: Sequence["AxisGroup"], operation: str, size: int, device: Any) -> None:
    """The ranks of a host gather at once, and each needs room for the whole, its sum and a result."""
    if size <= _ALWAYS_AFFORDABLE:
        return
    free = _free_bytes(device)
    for group in groups:
        free = min(group.gather_objects(free))
    if 3 * size > free:
        raise ShardwiseError(
            f"{operation} cannot work on the shard of a tensor that a rank holds, and the whole tensor's "
            f"{size / 2**30:.1f} GiB do not fit in a rank's free memory. Use elementwise operations and reductions, "
            "call the layer itself in place of using its weight, or make the batch smaller."
        )


def _free_bytes(device: Any) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return Host().free_memory()[0] // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _refuse(operation: str) -> NoReturn:
    raise ShardwiseError(
        f"Only some ranks have come to {operation}, which needs the others. Compute it on every rank, and then print "
        "or keep the result on one."
    )
