"""What every rank does first: take its cores, and meet the others."""

import socket
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise import native, system
from shardwise.distributed.channel import LOOPBACK, Channel
from shardwise.distributed.collectives.multi_host import across_hosts
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.ring import Link, Ring
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.process import RankProcess
from shardwise.distributed.worker.store_tunnel import reach_store, serve_store
from shardwise.tensors.dtypes import Array

if TYPE_CHECKING:
    from shardwise.distributed.collectives.communicator import Communicator


def join(process: RankProcess) -> tuple[RankSetup, ProcessGroup]:
    """The group is that of the rank's stage."""
    setup: RankSetup = process.inbox.get()
    system.pin_to(setup.placement.cpus)  # before any weight is touched, so that its page is on our NUMA node
    if process.rank == 0 and process.store_port and len(setup.hosts) > 1:
        store_of(process)  # others may need it, even if this rank does not
        serve_store(process.links, process.store_port)
    parts = setup.stage_by_host
    own = next(part for part in parts if process.rank in part)
    if len(parts) == 1:
        return setup, _within_host(process, setup, own, process.heartbeat)
    local = _within_host(process, setup, own, np.zeros(1, np.uint64)) if len(own) > 1 else None
    speakers, style = [part.start for part in parts], wait_style(setup) if setup.shared_memory else None
    return setup, across_hosts(process.links, "stage", speakers, local, process.heartbeat, style)


@cache
def store_of(process: RankProcess) -> Any:
    from shardwise.distributed.collectives.gloo import open_store

    port = process.store_port or reach_store(process.links)
    return open_store((LOOPBACK, port), process.rendezvous if process.rank == 0 else None)


def open_ring(process: RankProcess, setup: RankSetup) -> Ring:
    """For the first rank of each stage."""
    rank, grid = process.rank, setup.grid
    before, after = grid.neighbour(rank, -1), grid.neighbour(rank, 1)
    links: dict[int, Link] = {}
    # By sender, so that all the stages open their links in the same order.
    for sender, other, descriptor in sorted([(before, before, process.inward), (rank, after, process.outward)]):
        is_local = descriptor >= 0
        connection = socket.socket(fileno=descriptor) if is_local else process.links.between(f"ring {sender}", other)
        links[sender] = Channel(connection)
    return Ring(links[before], links[rank], process.shared_state.passed[rank : rank + 1])


def open_communicator(process: RankProcess, setup: RankSetup, group: ProcessGroup) -> "Communicator":
    """It also makes the rank's device the current one. Every rank calls it once, before it takes its job.

    If it fails its check or hangs in it, the caller starts new ranks on the next route.
    """
    from shardwise.distributed.collectives import cuda
    from shardwise.distributed.collectives.communicator import Alone, ThroughHost
    from shardwise.distributed.collectives.gloo import distributed
    from shardwise.distributed.collectives.self_test import open_checked

    device = cuda.use_device(setup.device) if setup.device.startswith("cuda") else None
    if setup.grid.tp == 1:
        return Alone(process.heartbeat)
    if device is None or setup.route.way == "host":
        return ThroughHost(group)
    setup.route.configure_nccl(process.rank, on_one_host=len(setup.stage_by_host) == 1)
    store = distributed.PrefixStore(f"communicator/{process.rank - setup.index}", store_of(process))
    group.all_gather(b"")  # the deadline starts once all have imported torch
    process.shared_state.connecting[process.rank] = 1
    communicator = open_checked(setup.route, store, setup.index, setup.grid.tp, device, group, process.heartbeat)
    process.shared_state.connecting[process.rank] = 0
    group.all_gather(b"")  # so that no later fault is taken for one of the communicator's
    return communicator


def wait_style(setup: RankSetup) -> Any:
    return native.wait_style(spin=not setup.placement.crowded)


def _within_host(process: RankProcess, setup: RankSetup, ranks: range, heartbeat: Array) -> ProcessGroup:
    if not setup.shared_memory:
        from shardwise.distributed.collectives.gloo import GlooGroup, distributed, process_group

        store = distributed.PrefixStore(f"host/{ranks.start}", store_of(process))
        return GlooGroup(process_group(store, ranks.index(process.rank), len(ranks), LOOPBACK), heartbeat)
    kind = native.module().SharedGroup
    memory = process.shared_state.collectives[kind.bytes_needed(ranks.start) : kind.bytes_needed(ranks.stop)]
    place = ranks.index(process.rank), len(ranks)
    group: ProcessGroup = kind(memory, *place, heartbeat, wait_style(setup), native.instruction_set())
    return group
