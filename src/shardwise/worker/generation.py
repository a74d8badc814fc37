"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from typing import Any, NoReturn

import numpy as np

from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.packing import Arena
from shardwise.backends.interface import Backend
from shardwise.collectives.group import Group
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.planning import rows_held
from shardwise.decoder.quantizing import quantized
from shardwise.engine.executor import Executor, HostExecutor
from shardwise.engine.messages import Job, Ready, Setup
from shardwise.engine.scheduler import Scheduler
from shardwise.ranks.member import Member
from shardwise.worker.joining import join, open_links, wait_style


def serve(member: Member) -> NoReturn:
    setup, group = join(member)
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    job, loader, executor = (_load_on_device if setup.backend == "cuda" else _load_on_host)(member, setup, group)
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    member.send(Ready(loader.weight_bytes))
    if member.rank == 0:
        executor.lead(Scheduler(job.capacity, job.description.short_length), member.inbox, member.send)
    executor.follow()


# Each does the slow part of its start before it takes the job, while the caller imports transformers.
def _load_on_host(member: Member, setup: Setup, group: Group) -> tuple[Job, Loader, Executor]:
    threads = setup.placement.threads
    backend: Any
    if setup.backend == "cpu":
        arena = Arena(setup.expected_bytes)
        arena.touch_while(member.inbox.empty)
        job: Job = member.inbox.get()
        backend = CpuBackend(job.dtype, job.capacity, group, threads, wait_style(setup), arena)
    else:
        from shardwise.backends.reference.backend import ReferenceBackend

        job = member.inbox.get()
        backend = ReferenceBackend(setup.device, job.dtype, job.capacity, group, threads)
    loader, words = _loader(member, job, backend), _words(job, member.rank)
    return job, loader, HostExecutor(backend.prepare(loader.load().forward), group, words, answer=loader.read_back)


def _load_on_device(member: Member, setup: Setup, group: Group) -> tuple[Job, Loader, Executor]:
    from shardwise.backends.cuda.backend import CudaBackend
    from shardwise.backends.cuda.card import Card
    from shardwise.engine.device_executor import DeviceExecutor

    links = open_links(member, setup, group)
    job: Job = member.inbox.get()
    backend = CudaBackend(Card.of(setup.device), links, job.dtype, job.capacity)
    loader, vocabularies = _loader(member, job, backend), [_words(job, rank) for rank in range(member.ranks)]
    decoder = loader.load()
    group.all_gather(b"")  # a rank that is still loading would leave the others' first sum spinning on their cards
    steps = backend.prepare(decoder.forward, vocabularies, member.rank)
    if steps.card.is_real:
        steps.warm_up()
    return job, loader, DeviceExecutor(steps, group, vocabularies[member.rank], loader.read_back)


def _loader(member: Member, job: Job, backend: Backend) -> Loader:
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    tensors = quantized(job.description, tensors, job.codings)
    return Loader(job.description, job.plan, member.rank, tensors, job.dtype, job.kv_dtype, backend, member.count_read)


def _words(job: Job, rank: int) -> range:
    return rows_held(job.plan, job.description.embedding, rank)
