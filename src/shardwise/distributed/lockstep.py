"""Steps that every rank takes, so that a fault on one is raised on all and none is left waiting."""

import time
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from shardwise.distributed.axis_group import store_for
from shardwise.distributed.rank_context import rank_context
from shardwise.errors import ShardwiseError, check_positive

T = TypeVar("T")
_PIECE_BYTES = 1 << 24
_PATIENCE_WITH_FIRST = 20  # times the timeout: it often evaluates or logs alone


def on_every_rank(function: Callable[[], T]) -> list[T]:
    """Each rank's result."""
    world = rank_context().world
    try:
        result = function()
    except Exception as error:
        is_ours = isinstance(error, ShardwiseError)
        world.gather_objects((None, error if is_ours else ShardwiseError(f"Rank {world.index} raised {error!r}.")))
        raise
    outcomes = world.gather_objects((result, None))
    for _, failure in outcomes:
        if failure:
            raise failure
    return [each for each, _ in outcomes]


def on_first_rank(function: Callable[[], T]) -> T:
    return cast(T, on_every_rank(lambda: None if rank_context().world.index else function())[0])


def copy_from_first(tensor: Tensor) -> Tensor:
    values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    for piece in values.view(-1).view(torch.uint8).split(_PIECE_BYTES):
        piece.numpy()[:] = rank_context().world.broadcast_object(piece.numpy())
    return values


def barrier(call: str, timeout: float) -> None:
    """Raises unless every rank comes. It goes through the store, since the others may be in any collective."""
    context = rank_context()
    own, store = context.world.index, store_for(f"barrier {context.barriers}")
    wait = check_positive("timeout", timeout) * (_PATIENCE_WITH_FIRST if own else 1)
    awaited, deadline = [0] if own else list(range(1, context.world.size)), time.monotonic() + wait
    if own:
        store.set(str(own), call)
    context.heartbeat += 1  # so that `launch` notices a rank that has returned
    while awaited := [rank for rank in awaited if not store.check([str(rank)])]:
        if time.monotonic() > deadline:
            context.heartbeat -= 1
            store.delete_key(str(own))
            raise ShardwiseError(
                f"Rank {own} called {call}, and rank {awaited[0]} did not within {wait:g} seconds. Every rank "
                "must call it, since each holds a shard of the model. If it was only late, raise timeout."
            )
        time.sleep(0.002)
    if not own:
        store.set("0", call)
    context.barriers += 1
    if len(calls := set(context.world.gather_objects(call))) > 1:
        raise ShardwiseError(f"The ranks called {' and '.join(sorted(calls))}. Every rank must make the same calls.")
