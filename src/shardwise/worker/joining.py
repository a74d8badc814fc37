"""What every rank does first: take its cores, and meet the others."""

from typing import Any

from shardwise import native
from shardwise.collectives.group import Group
from shardwise.engine.messages import Setup
from shardwise.ranks import system
from shardwise.ranks.member import Member


def join(member: Member, store: Any = None) -> tuple[Setup, Group]:
    setup: Setup = member.inbox.get()
    system.pin_to(setup.placement.cpus)  # before any weight is touched, so that its page is on our NUMA node
    heartbeat = member.board.heartbeats[member.rank : member.rank + 1]
    if not setup.shared_memory:
        from shardwise.collectives.gloo import GlooGroup, open_store

        store = store or open_store(member.rank, member.ranks, member.rendezvous)
        return setup, GlooGroup.on_loopback(member.rank, member.ranks, store, heartbeat)
    return setup, native.module().SharedGroup(
        member.board.collectives, member.rank, member.ranks, heartbeat, wait_style(setup), native.instruction_set()
    )


def wait_style(setup: Setup) -> Any:
    return native.module().WaitStyle(spin=not setup.placement.crowded, futex=system.use_linux_calls())
