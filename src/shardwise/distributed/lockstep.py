"""Steps that every rank of a mesh takes, so that a fault on one is raised on all and none is left waiting."""

import time
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from shardwise.distributed.axis_group import store_for
from shardwise.distributed.collectives.process_group import gather
from shardwise.distributed.mesh import Mesh
from shardwise.errors import ShardwiseError, check_positive

T = TypeVar("T")
_PIECE_BYTES = 1 << 24
_PATIENCE_WITH_FIRST = 20  # times the timeout: it often evaluates or logs alone


def on_every_rank(mesh: Mesh, function: Callable[[], T]) -> list[T]:
    """Each rank's result."""
    try:
        result = function()
    except Exception as error:
        is_ours = isinstance(error, ShardwiseError)
        gather(mesh._world, (None, error if is_ours else ShardwiseError(f"Rank {mesh.rank} raised {error!r}.")))
        raise
    outcomes = gather(mesh._world, (result, None))
    for _, failure in outcomes:
        if failure:
            raise failure
    return [each for each, _ in outcomes]


def on_first_rank(mesh: Mesh, function: Callable[[], T]) -> T:
    return cast(T, on_every_rank(mesh, lambda: None if mesh.rank else function())[0])


def copy_from_first(mesh: Mesh, tensor: Tensor) -> Tensor:
    values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    for piece in values.view(-1).view(torch.uint8).split(_PIECE_BYTES):
        piece.numpy()[:] = mesh._from_first(piece.numpy())
    return values


def meet(mesh: Mesh, call: str, timeout: float) -> None:
    """Raises unless every rank comes. It goes through the store, since the others may be in any collective."""
    place, store = mesh._place, store_for(f"meeting {mesh._place.meetings}")
    wait = check_positive("timeout", timeout) * (_PATIENCE_WITH_FIRST if mesh.rank else 1)
    awaited, deadline = [0] if mesh.rank else list(range(1, mesh._ranks)), time.monotonic() + wait
    if mesh.rank:
        store.set(str(mesh.rank), call)
    place.heartbeat += 1  # so that `launch` notices a rank that has returned
    while awaited := [rank for rank in awaited if not store.check([str(rank)])]:
        if time.monotonic() > deadline:
            place.heartbeat -= 1
            store.delete_key(str(mesh.rank))
            raise ShardwiseError(
                f"Rank {mesh.rank} called {call}, and rank {awaited[0]} did not within {wait:g} seconds. Every rank "
                "must call it, since each holds a part of the model. If it was only late, raise timeout."
            )
        time.sleep(0.002)
    if not mesh.rank:
        store.set("0", call)
    place.meetings += 1
    if len(calls := set(gather(mesh._world, call))) > 1:
        raise ShardwiseError(f"The ranks called {' and '.join(sorted(calls))}. Every rank must make the same calls.")
