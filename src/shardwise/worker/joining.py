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


def open_links(member: Member, setup: Setup, group: Group) -> "Links":
    """It also makes the rank's device the current one. Every rank calls it once, before it takes its job."""
    import torch

    from shardwise.collectives.links import Alone, ThroughHost

    if setup.device.startswith("cuda"):
        torch.cuda.set_device(setup.device)
    return Alone(member.heartbeat) if member.ranks == 1 else ThroughHost(group)


def wait_style(setup: Setup) -> Any:
    return native.module().WaitStyle(spin=not setup.placement.crowded, futex=system.use_linux_calls())
