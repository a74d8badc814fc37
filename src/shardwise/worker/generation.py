"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from shardwise import native
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.packing import Arena
from shardwise.backends.interface import Backend, Capacity
from shardwise.collectives.group import Group
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.planning import rows_held
from shardwise.engine.executor import Executor
from shardwise.engine.messages import Job, Ready, Setup
from shardwise.engine.scheduler import Scheduler
from shardwise.ranks import system
from shardwise.ranks.member import Member


def serve(member: Member) -> NoReturn:
    setup: Setup = member.inbox.get()
    system.pin_to(setup.placement.cpus)  # before any weight is touched, so that its page is on our NUMA node
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    group = _connect(member, setup)
    open_backend = _warm_up(member, setup, group)
    job: Job = member.inbox.get()

    def count_read(parameters: int) -> None:
        member.board.loaded[member.rank] += parameters

    backend = open_backend(job.dtype, job.capacity)
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    loader = Loader(job.description, job.plan, member.rank, tensors, job.dtype, backend, count_read)
    run = backend.prepare(loader.load().forward)
    executor = Executor(run, group, rows_held(job.plan, job.description.embedding, member.rank))
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    member.send(Ready(loader.weight_bytes))
    if member.rank == 0:
        executor.lead(Scheduler(job.capacity, job.description.short_length), member.inbox, member.send)
    executor.follow()


def _wait_style(setup: Setup) -> Any:
    return native.module().WaitStyle(spin=not setup.placement.crowded, futex=system.use_linux_calls())


def _connect(member: Member, setup: Setup) -> Group:
    heartbeat = member.board.heartbeats[member.rank : member.rank + 1]
    if not setup.shared_memory:
        from shardwise.collectives.gloo import GlooGroup

        return GlooGroup(member.rank, member.ranks, member.rendezvous, heartbeat)
    group: Group = native.module().SharedGroup(
        member.board.collectives, member.rank, member.ranks, heartbeat, _wait_style(setup), native.instruction_set()
    )
    return group


def _warm_up(member: Member, setup: Setup, group: Group) -> Callable[[str, Capacity], Backend]:
    """Does the slow part of a back end's start while the caller imports transformers."""
    threads = setup.placement.threads
    if setup.backend == "cpu":
        arena = Arena(setup.expected_bytes)
        arena.touch_while(member.inbox.empty)
        return partial(CpuBackend, group=group, threads=threads, wait_style=_wait_style(setup), arena=arena)
    from shardwise.backends.reference.backend import ReferenceBackend

    return partial(ReferenceBackend, setup.device, group=group, threads=threads)
