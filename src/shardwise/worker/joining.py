"""What every rank does first: take its cores, and meet the others."""

from typing import TYPE_CHECKING, Any

from shardwise import native
from shardwise.collectives.group import Group
from shardwise.engine.messages import Setup
from shardwise.ranks import system
from shardwise.ranks.member import Member

if TYPE_CHECKING:
    from shardwise.collectives.links import Links


def join(member: Member, store: Any = None) -> tuple[Setup, Group]:
    setup: Setup = member.inbox.get()
    system.pin_to(setup.placement.cpus)  # before any weight is touched, so that its page is on our NUMA node
    if not setup.shared_memory:
        from shardwise.collectives.gloo import GlooGroup, open_store

        store = store or open_store(member.rank, member.ranks, member.rendezvous)
        return setup, GlooGroup.on_loopback(member.rank, member.ranks, store, member.heartbeat)
    return setup, native.module().SharedGroup(
        member.board.collectives,
        member.rank,
        member.ranks,
        member.heartbeat,
        wait_style(setup),
        native.instruction_set(),
    )


def open_links(member: Member, setup: Setup, group: Group, store: Any = None) -> "Links":
    """It also makes the rank's device the current one. Every rank calls it once, before it takes its job.

    If the links fail their check or hang in it, the caller starts new ranks on the next route.
    """
    from shardwise.collectives import cuda
    from shardwise.collectives.checking import open_checked
    from shardwise.collectives.gloo import open_store
    from shardwise.collectives.links import Alone, ThroughHost

    device = cuda.use_device(setup.device) if setup.device.startswith("cuda") else None
    if member.ranks == 1:
        return Alone(member.heartbeat)
    if device is None or setup.route.way == "host":
        return ThroughHost(group)
    setup.route.configure_nccl(member.rank, on_one_host=True)
    store = store or open_store(member.rank, member.ranks, member.rendezvous, is_served=not setup.shared_memory)
    group.all_gather(b"")  # the deadline starts once all have imported torch
    member.board.linking[member.rank] = 1
    links = open_checked(setup.route, store, member.rank, member.ranks, device, group, member.heartbeat)
    member.board.linking[member.rank] = 0
    group.all_gather(b"")  # so that no later fault is taken for one of the links
    return links


def wait_style(setup: Setup) -> Any:
    return native.module().WaitStyle(spin=not setup.placement.crowded, futex=system.use_linux_calls())
