"""The communicator of ranks that torchrun started. Nobody can start those again, so it falls back in place."""

import atexit
import os

import numpy as np

from shardwise.distributed.collectives import cuda
from shardwise.distributed.collectives.communicator import Communicator, ThroughHost
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.collectives.nccl import Nccl
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.distributed.collectives.routes import Route
from shardwise.distributed.collectives.self_test import open_checked
from shardwise.distributed.collectives.subgroups import Subgroups
from shardwise.errors import CommunicatorFailed, ShardwiseError
from shardwise.logger import warn
from shardwise.threads import in_background


def open_in_place(way: str, device: str, group: ProcessGroup, subgroups: Subgroups) -> Communicator:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    route = Route(way if ranks > 1 else "host", len(set(gather(group, cuda.identity_of(device)))) < ranks)
    while route.way != "host":
        route.configure_nccl(rank, on_one_host=os.environ.get("LOCAL_WORLD_SIZE") == str(ranks))
        outcome = _try(route, device, subgroups)
        causes = gather(group, "" if isinstance(outcome, Nccl) else outcome)
        cause = next(filter(None, causes), "")
        if None in causes:  # a kernel may still be spinning, so the GPU cannot be trusted
            raise ShardwiseError(
                f"All-reduce through {route} hung for {CommunicatorFailed.DEADLINE} seconds in its check. Run again "
                f'with NCCL_P2P_DISABLE=1 in the environment, or give all_reduce="host" to load. {cause}'.strip()
            )
        if isinstance(outcome, Nccl) and not cause:
            atexit.register(outcome.shut_down)
            return outcome
        # NCCL has read its settings, so it is too late to turn peer access off.
        instead = route._replace(way="nccl" if route.way == "symmetric" else "host")
        if rank == 0:
            warn(route.explain_fallback(instead, cause))
        route = instead
    return ThroughHost(group)


def _try(route: Route, device: str, subgroups: Subgroups) -> Nccl | str | None:
    """The communicator, or what was raised, or None if it hangs."""
    heartbeat, store = np.zeros(1, np.uint64), distributed.distributed_c10d._get_default_store()
    host = subgroups.open([range(distributed.get_world_size())])  # its own, since a rank may get stuck in it

    def run() -> Nccl | str:
        try:
            place = distributed.get_rank(), distributed.get_world_size(), cuda.use_device(device)
            return open_checked(route, store, *place, host, heartbeat)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    try:
        return in_background(run).result(CommunicatorFailed.DEADLINE)
    except TimeoutError:
        return None
