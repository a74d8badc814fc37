"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.packing import Arena
from shardwise.backends.interface import Backend, Capacity
from shardwise.collectives.group import Group
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.planning import rows_held
from shardwise.decoder.quantizing import quantized
from shardwise.engine.executor import Executor
from shardwise.engine.messages import Job, Ready, Setup
from shardwise.engine.scheduler import Scheduler
from shardwise.ranks.member import Member
from shardwise.worker.joining import join, wait_style


def serve(member: Member) -> NoReturn:
    setup, group = join(member)
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    open_backend = _warm_up(member, setup, group)
    job: Job = member.inbox.get()
    backend = open_backend(job.dtype, job.capacity)
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    tensors = quantized(job.description, tensors, job.codings)
    loader = Loader(
        job.description, job.plan, member.rank, tensors, job.dtype, job.kv_dtype, backend, member.count_read
    )
    run = backend.prepare(loader.load().forward)
    words = rows_held(job.plan, job.description.embedding, member.rank)
    executor = Executor(run, group, words, answer=loader.read_back)
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    member.send(Ready(loader.weight_bytes))
    if member.rank == 0:
        executor.lead(Scheduler(job.capacity, job.description.short_length), member.inbox, member.send)
    executor.follow()


def _warm_up(member: Member, setup: Setup, group: Group) -> Callable[[str, Capacity], Backend]:
    """Does the slow part of a back end's start while the caller imports transformers."""
    threads = setup.placement.threads
    if setup.backend == "cpu":
        arena = Arena(setup.expected_bytes)
        arena.touch_while(member.inbox.empty)
        return partial(CpuBackend, group=group, threads=threads, wait_style=wait_style(setup), arena=arena)
    from shardwise.backends.reference.backend import ReferenceBackend

    return partial(ReferenceBackend, setup.device, group=group, threads=threads)
