"""The processes that a launcher started: `deepspeed`, torchrun or `shardwise.launch`."""

import atexit
import os
from datetime import timedelta
from typing import NamedTuple

from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.process_group import has_launcher
from shardwise.errors import ShardwiseError, explained


class LauncherRank(NamedTuple):
    rank: int
    processes: int


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Sets up torch.distributed, with this process alone if no launcher started it.

    The group is always gloo's, whatever `dist_backend` is: a model on GPUs opens its own NCCL communicator.
    """
    if distributed.is_initialized() or dist_init_required is False:
        return
    if init_method or has_launcher():
        place = {"init_method": init_method, "rank": rank, "world_size": world_size}
    elif max(world_size, int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))) > 1:
        raise ShardwiseError(
            "This is one of several processes, but RANK, WORLD_SIZE and MASTER_ADDR are not set, and MPI is not asked "
            "for them. Give init_method, or start the script with torchrun."
        )
    else:
        place = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    with explained("torch.distributed cannot be set up"):
        distributed.init_process_group("gloo", timeout=timeout, **place)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def find_launcher_rank() -> LauncherRank:
    """It waits for no other process, since one may want a model for itself alone."""
    if has_launcher() and os.environ["WORLD_SIZE"] == "1":
        init_distributed()  # scripts go on to ask torch for their rank
    if distributed.is_initialized():
        return LauncherRank(distributed.get_rank(), distributed.get_world_size())
    if has_launcher():
        return LauncherRank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return LauncherRank(0, 1)
