"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.interface import Backend, Capacity, StepRunner
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup, Ready
from shardwise.distributed.worker.groups import join, open_links, open_ring, wait_style
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.executor import Executor, HostExecutor
from shardwise.engine.fairness import ACCELERATOR_QUOTA, CPU_QUOTA
from shardwise.engine.loop import Loop
from shardwise.engine.model_runner import HostRunner
from shardwise.engine.model_shard import ModelShard, drafter_for, load_parts
from shardwise.engine.pipeline import Stage
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.draft_vocab import spread_on_device, spread_on_host
from shardwise.protocol.job import DecoderJob


def serve(member: RankProcess) -> NoReturn:
    setup, group = join(member)
    ring = open_ring(member, setup) if setup.grid.pp > 1 and setup.index == 0 else None
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    if setup.xla:
        from shardwise.engine.xla_worker import load_on_xla

        _run(member, setup, *load_on_xla(member, setup.xla, group))
    job, parts, work = (_load_on_device if setup.backend == "cuda" else _load_on_host)(member, setup, group)
    is_alone = setup.grid.pp == 1
    loop = cast(Executor, work) if is_alone else Stage(work, group, parts[0].answer, ring, setup.grid.pp)
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    ready = Ready(sum(part.loader.weight_bytes for part in parts), sum(part.cache_bytes for part in parts))
    _run(member, setup, job, loop, ready)


def _run(member: RankProcess, setup: RankSetup, job: DecoderJob, loop: Loop, ready: Ready) -> NoReturn:
    member.board.passed[member.rank] = 1
    member.send(ready)
    if setup.index > 0:
        loop.follow()
    if isinstance(loop, Stage) and job.plan.layers.start > 0:
        loop.pass_on()
    quota = CPU_QUOTA if setup.device == "cpu" and not setup.xla else ACCELERATOR_QUOTA
    scheduler = Scheduler(job.capacity, job.description.short_length, job.speculation, job.reach, setup.grid.pp, quota)
    loop.lead(scheduler, member.inbox, member.send)


# Each does the slow part of its start before it takes the job, while the caller imports transformers.
def _load_on_host(
    member: RankProcess, setup: RankSetup, group: ProcessGroup
) -> tuple[DecoderJob, list[ModelShard], Executor | StepRunner]:
    threads = setup.placement.threads
    backend_for: Callable[[str, Capacity], Backend]
    if setup.backend == "cpu":
        arena = Arena(setup.expected_bytes)
        arena.touch_while(member.inbox.empty)
        backend_for = partial(CpuBackend, group=group, threads=threads, wait_style=wait_style(setup), arena=arena)
    else:
        from shardwise.backends.reference.backend import ReferenceBackend

        backend_for = partial(ReferenceBackend, setup.device, group=group, threads=threads)
    job: DecoderJob = member.inbox.get()
    model, *drafts = parts = load_parts(member, setup.index, job, backend_for)
    run = model.backend.prepare(model.forward)
    if not job.plan.is_last:
        return job, parts, run
    executor = HostExecutor(run, group, model.words, model.answer)
    for draft in drafts:
        run = draft.backend.prepare(draft.forward)
        if (places := draft.places) is not None:
            run = spread_on_host(run, places, len(draft.words))
        executor.drafter = drafter_for(job, HostRunner(run, group, draft.words))
    return job, parts, executor


def _load_on_device(
    member: RankProcess, setup: RankSetup, group: ProcessGroup
) -> tuple[DecoderJob, list[ModelShard], Executor | StepRunner]:
    from shardwise.backends.cuda.backend import CudaBackend
    from shardwise.backends.cuda.device import CudaDevice
    from shardwise.engine.device_executor import DeviceExecutor, DeviceRunner

    links = open_links(member, setup, group)
    job: DecoderJob = member.inbox.get()
    card = CudaDevice.of(setup.device)
    model, *drafts = parts = load_parts(member, setup.index, job, partial(CudaBackend, card, links))
    group.all_gather(b"")  # a rank that is still loading would leave the others' first sum spinning on their cards
    if not job.plan.is_last:
        return job, parts, model.backend.prepare_unsampled(model.forward)

    def prepare(part: ModelShard) -> Any:
        forward = part.forward
        if (places := part.places) is not None:
            forward = spread_on_device(forward, card.tensor(places), len(part.words))
        steps = part.backend.prepare(forward, part.vocabularies, setup.index)
        if steps.card.is_real:
            steps.warm_up()
        return steps

    executor = DeviceExecutor(prepare(model), group, model.words, model.answer)
    for draft in drafts:
        executor.drafter = drafter_for(job, DeviceRunner(prepare(draft), group, draft.words))
    return job, parts, executor
