"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.packing import Arena
from shardwise.backends.interface import Backend, Capacity, Operations, Rows
from shardwise.collectives.group import Group
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.planning import rows_held
from shardwise.decoder.quantizing import quantized
from shardwise.engine.blocks import Reach
from shardwise.engine.drafters import ModelDrafter
from shardwise.engine.executor import Executor, HostExecutor
from shardwise.engine.messages import Job, Ready, Setup
from shardwise.engine.runners import HostRunner
from shardwise.engine.scheduler import Scheduler
from shardwise.ranks.member import Member
from shardwise.worker.joining import join, open_links, wait_style


def serve(member: Member) -> NoReturn:
    setup, group = join(member)
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    job, parts, executor = (_load_on_device if setup.backend == "cuda" else _load_on_host)(member, setup, group)
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    member.send(Ready(sum(part.loader.weight_bytes for part in parts)))
    if member.rank == 0:
        model = job.description
        reach = None if job.draft else Reach.of(job.capacity.sparsity, model.window)
        executor.lead(Scheduler(job.capacity, model.short_length, job.speculation, reach), member.inbox, member.send)
    executor.follow()


class _Part(NamedTuple):
    """The model or its draft."""

    backend: Any
    loader: Loader
    forward: Callable[[Operations], Rows]
    vocabularies: list[range]  # by rank


# Each does the slow part of its start before it takes the job, while the caller imports transformers.
def _load_on_host(member: Member, setup: Setup, group: Group) -> tuple[Job, list[_Part], Executor]:
    threads = setup.placement.threads
    backend_for: Callable[[str, Capacity], Backend]
    if setup.backend == "cpu":
        arena = Arena(setup.expected_bytes)
        arena.touch_while(member.inbox.empty)
        backend_for = partial(CpuBackend, group=group, threads=threads, wait_style=wait_style(setup), arena=arena)
    else:
        from shardwise.backends.reference.backend import ReferenceBackend

        backend_for = partial(ReferenceBackend, setup.device, group=group, threads=threads)
    job: Job = member.inbox.get()
    model, *drafts = parts = _load(member, job, backend_for)
    run = model.backend.prepare(model.forward)
    executor = HostExecutor(run, group, model.vocabularies[member.rank], answer=model.loader.read_back)
    for draft in drafts:
        runner = HostRunner(draft.backend.prepare(draft.forward), group, draft.vocabularies[member.rank])
        executor.drafter = ModelDrafter(runner, job.capacity)
    return job, parts, executor


def _load_on_device(member: Member, setup: Setup, group: Group) -> tuple[Job, list[_Part], Executor]:
    from shardwise.backends.cuda.backend import CudaBackend
    from shardwise.backends.cuda.card import Card
    from shardwise.engine.device_executor import DeviceExecutor, DeviceRunner

    links = open_links(member, setup, group)
    job: Job = member.inbox.get()
    model, *drafts = parts = _load(member, job, partial(CudaBackend, Card.of(setup.device), links))
    group.all_gather(b"")  # a rank that is still loading would leave the others' first sum spinning on their cards

    def prepare(part: _Part) -> Any:
        steps = part.backend.prepare(part.forward, part.vocabularies, member.rank)
        if steps.card.is_real:
            steps.warm_up()
        return steps

    executor = DeviceExecutor(prepare(model), group, model.vocabularies[member.rank], model.loader.read_back)
    for draft in drafts:
        runner = DeviceRunner(prepare(draft), group, draft.vocabularies[member.rank])
        executor.drafter = ModelDrafter(runner, job.capacity)
    return job, parts, executor


def _load(member: Member, job: Job, backend_for: Callable[[str, Capacity], Backend]) -> list[_Part]:
    parts = []
    for each in filter(None, (job, job.draft)):
        backend = backend_for(each.dtype, each.capacity)
        loader = _loader(member, each, backend)
        vocabularies = [rows_held(each.plan, each.description.embedding, rank) for rank in range(member.ranks)]
        parts.append(_Part(backend, loader, loader.load().forward, vocabularies))
    return parts


def _loader(member: Member, job: Job, backend: Backend) -> Loader:
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    tensors = quantized(job.description, tensors, job.codings)
    return Loader(job.description, job.plan, member.rank, tensors, job.dtype, job.kv_dtype, backend, member.count_read)
