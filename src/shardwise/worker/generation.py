"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from typing import Any, NoReturn

import numpy as np

from shardwise import native
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.interface import Backend
from shardwise.collectives.group import Group
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.planning import rows_held
from shardwise.engine.executor import Executor
from shardwise.engine.messages import Job, Ready
from shardwise.engine.scheduler import Scheduler
from shardwise.ranks import system
from shardwise.ranks.member import Member


def serve(member: Member) -> NoReturn:
    job: Job = member.inbox.get()
    system.pin_to(job.placement.cpus)  # before any weight is touched, so that its page is on our NUMA node
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    group = _connect(member, job)

    def count_read(parameters: int) -> None:
        member.board.loaded[member.rank] += parameters

    backend = _open_backend(job, group)
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    loader = Loader(job.description, job.plan, member.rank, tensors, job.dtype, backend, count_read)
    run = backend.prepare(loader.load().forward, job.description.rotary)
    executor = Executor(run, group, rows_held(job.plan, job.description.embedding, member.rank))
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    member.send(Ready(loader.weight_bytes))
    if member.rank == 0:
        executor.lead(Scheduler(job.capacity), member.inbox, member.send)
    executor.follow()


def _wait_style(job: Job) -> Any:
    return native.module().WaitStyle(spin=not job.placement.crowded, futex=system.use_linux_calls())


def _connect(member: Member, job: Job) -> Group:
    heartbeat = member.board.heartbeats[member.rank : member.rank + 1]
    if not job.shared_memory:
        from shardwise.collectives.gloo import GlooGroup

        return GlooGroup(member.rank, member.ranks, member.rendezvous, heartbeat)
    group: Group = native.module().SharedGroup(
        member.board.collectives, member.rank, member.ranks, heartbeat, _wait_style(job), native.instruction_set()
    )
    return group


def _open_backend(job: Job, group: Group) -> Backend:
    if job.backend == "cpu":
        return CpuBackend(job.dtype, job.capacity, group, job.placement.threads, _wait_style(job))
    from shardwise.backends.reference.backend import ReferenceBackend

    return ReferenceBackend(job.device, job.dtype, job.capacity, group, job.placement.threads)
