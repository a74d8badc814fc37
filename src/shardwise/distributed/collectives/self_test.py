"""Opening a route between GPUs, and trying it on known values. On some GPUs a sum is wrong and nothing raises."""

import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.distributed.collectives import cuda
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.nccl import SYMMETRIC_BYTES, Nccl, Symmetric
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.distributed.collectives.routes import Route
from shardwise.errors import CommunicatorFailed

# NCCL chooses its protocol by size.
_TRIALS = [
    (torch.float32, 3),
    (torch.float32, SYMMETRIC_BYTES // 4),
    (torch.bfloat16, 4096),
    (torch.float16, 4099),
    (torch.float32, 1 << 21),
]
_REPLAYS = 2


def open_checked(
    route: Route,
    store: Any,
    rank: int,
    ranks: int,
    device: torch.device,
    host: ProcessGroup,
    heartbeat: NDArray[np.uint64],
) -> Nccl:
    """It may hang, so the deadline is the caller's. A wrong sum raises on every rank."""
    kind = Symmetric if route.way == "symmetric" else Nccl
    communicator = kind(distributed.PrefixStore(f"shardwise/{route.way}", store), rank, ranks, device, host, heartbeat)
    with torch.no_grad():
        _check(communicator, rank, ranks, device, host)
    return communicator


def _check(communicator: Communicator, rank: int, ranks: int, device: torch.device, host: ProcessGroup) -> None:
    known = [torch.empty(size, dtype=dtype, device=device) for dtype, size in _TRIALS]
    # The rounding of its sum shows whether all ranks add in the same order.
    noise = torch.from_numpy(np.random.default_rng(rank).standard_normal(4096, np.float32)).to(device)
    sums: list[Tensor] = []

    def step() -> None:
        sums[:] = [communicator.all_reduce(each.clone()) for each in (*known, noise)]

    run = step
    for turn in range(1 + _REPLAYS):
        if turn == 1:
            run = cuda.captured(step)
        for each in known:
            each.copy_(_part(len(each), turn, rank, ranks))
        run()
        *totals, rounded = (each.cpu() for each in sums)
        is_right = all(torch.equal(each.float(), _total(len(each), turn)) for each in totals)
        verdicts = gather(host, (is_right, zlib.crc32(rounded.numpy().tobytes())))
        when = "in a CUDA graph" if turn else "outside a CUDA graph"
        if wrong := [index for index, (is_right, _) in enumerate(verdicts) if not is_right]:
            raise CommunicatorFailed(f"Rank {wrong[0]} got a wrong sum {when}.")
        if len(set(verdicts)) > 1:
            raise CommunicatorFailed(f"The ranks rounded a sum differently {when}.")


def _part(size: int, turn: int, rank: int, ranks: int) -> Tensor:
    """Each place has a value on two ranks, so its sum is exact in bfloat16 at any number of ranks."""
    places, values = _pattern(size, turn)
    return values * (places % ranks == rank) + (turn + 1) * ((places + 1) % ranks == rank)


def _total(size: int, turn: int) -> Tensor:
    return _pattern(size, turn)[1] + (turn + 1)


def _pattern(size: int, turn: int) -> tuple[Tensor, Tensor]:
    places = torch.arange(size, dtype=torch.int32, device="cpu")
    return places, ((places + 7 * turn) % 127 + 1).float()
