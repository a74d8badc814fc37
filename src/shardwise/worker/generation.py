"""A rank of the fast decoder. On the cpu back end it needs only NumPy, so it starts in a moment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.packing import Arena, cache_bytes_per_token
from shardwise.backends.interface import BLOCK_TOKENS, Backend, Capacity, Operations, Rows, StepRunner
from shardwise.checkpoint.dtypes import Array
from shardwise.collectives.group import Group
from shardwise.decoder.caches import Transfer
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.quantizing import quantized
from shardwise.decoder.unloading import Question
from shardwise.engine.blocks import Reach
from shardwise.engine.drafters import Drafter, EagleDrafter, ModelDrafter
from shardwise.engine.executor import Executor, HostExecutor
from shardwise.engine.messages import Job, Ready, Setup
from shardwise.engine.pipeline import Stage
from shardwise.engine.runners import HostRunner, Runner
from shardwise.engine.scheduler import Scheduler
from shardwise.ranks.member import Member
from shardwise.worker.joining import join, open_links, open_ring, wait_style
from shardwise.worker.spreading import spread_on_device, spread_on_host


def serve(member: Member) -> NoReturn:
    setup, group = join(member)
    ring = open_ring(member, setup) if setup.grid.pp > 1 and setup.index == 0 else None
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    job, parts, work = (_load_on_device if setup.backend == "cuda" else _load_on_host)(member, setup, group)
    is_alone = setup.grid.pp == 1
    loop = cast(Executor, work) if is_alone else Stage(work, group, parts[0].answer, ring, setup.grid.pp)
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    member.board.passed[member.rank] = 1
    member.send(Ready(sum(part.loader.weight_bytes for part in parts), sum(part.cache_bytes for part in parts)))
    if setup.index > 0:
        loop.follow()
    if isinstance(loop, Stage) and job.plan.layers.start > 0:
        loop.pass_on()
    model, capacity = job.description, job.capacity
    reach = None if job.draft else Reach.of(capacity.sparsity, model.window, capacity.block_tokens)
    loop.lead(Scheduler(capacity, model.short_length, job.speculation, reach, setup.grid.pp), member.inbox, member.send)


class _Part(NamedTuple):
    """The model or its draft."""

    loader: Loader
    forward: Callable[[Operations], Rows]
    capacity: Capacity

    def answer(self, question: Question | list[Question] | Transfer) -> object:
        if isinstance(question, list):
            return list(map(self.answer, question))
        if isinstance(question, Question):
            return self.loader.read_back(question)
        held = self.loader.caches.get(question.layer)
        return held and held.transfer(question)

    @property
    def cache_bytes(self) -> int:
        kv_heads = sum(len(each.kv_heads) for each in self.loader.caches.values())
        per_token = cache_bytes_per_token(kv_heads, self.loader.description.head_dim, self.loader.kv_dtype)
        return self.capacity.cache_blocks * BLOCK_TOKENS * per_token

    @property
    def backend(self) -> Any:
        return self.loader.backend

    @property
    def vocabularies(self) -> list[range]:
        return [held["words"] for held in self.loader.plan.attributes]

    @property
    def words(self) -> range:
        return self.vocabularies[self.loader.rank]

    @property
    def places(self) -> Array | None:
        """Of its logits among its words, where it scores only some."""
        eagle, words = self.loader.description.eagle, self.words
        if eagle is None or eagle.words is None:
            return None
        return np.array([word - words.start for word in eagle.words if word in words], np.int64)


# Each does the slow part of its start before it takes the job, while the caller imports transformers.
def _load_on_host(member: Member, setup: Setup, group: Group) -> tuple[Job, list[_Part], Executor | StepRunner]:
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
    if not job.plan.is_last:
        return job, parts, run
    executor = HostExecutor(run, group, model.words, answer=model.answer)
    for draft in drafts:
        run = draft.backend.prepare(draft.forward)
        if (places := draft.places) is not None:
            run = spread_on_host(run, places, len(draft.words))
        executor.drafter = _drafter(job, HostRunner(run, group, draft.words))
    return job, parts, executor


def _load_on_device(member: Member, setup: Setup, group: Group) -> tuple[Job, list[_Part], Executor | StepRunner]:
    from shardwise.backends.cuda.backend import CudaBackend
    from shardwise.backends.cuda.card import Card
    from shardwise.engine.device_executor import DeviceExecutor, DeviceRunner

    links = open_links(member, setup, group)
    job: Job = member.inbox.get()
    card = Card.of(setup.device)
    model, *drafts = parts = _load(member, job, partial(CudaBackend, card, links))
    group.all_gather(b"")  # a rank that is still loading would leave the others' first sum spinning on their cards
    if not job.plan.is_last:
        return job, parts, model.backend.prepare_unsampled(model.forward)

    def prepare(part: _Part) -> Any:
        forward = part.forward
        if (places := part.places) is not None:
            forward = spread_on_device(forward, card.tensor(places), len(part.words))
        steps = part.backend.prepare(forward, part.vocabularies, setup.index)
        if steps.card.is_real:
            steps.warm_up()
        return steps

    executor = DeviceExecutor(prepare(model), group, model.words, model.answer)
    for draft in drafts:
        executor.drafter = _drafter(job, DeviceRunner(prepare(draft), group, draft.words))
    return job, parts, executor


def _load(member: Member, job: Job, backend_for: Callable[[str, Capacity], Backend]) -> list[_Part]:
    loader = _loader(member, job, backend_for(job.dtype, job.capacity))
    decoder = loader.load()
    if job.draft is None:
        return [_Part(loader, decoder.forward, job.capacity)]
    of_draft = _loader(member, job.draft, backend_for(job.draft.dtype, job.draft.capacity))
    decoder, draft = of_draft.load_head(decoder) if job.draft.description.eagle else (decoder, of_draft.load())
    return [_Part(loader, decoder.forward, job.capacity), _Part(of_draft, draft.forward, job.draft.capacity)]


def _drafter(job: Job, runner: Runner) -> Drafter:
    assert job.draft
    return (EagleDrafter if job.draft.description.eagle else ModelDrafter)(runner, job.capacity)


def _loader(member: Member, job: Job, backend: Backend) -> Loader:
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    tensors = quantized(job.description, tensors, job.codings)
    return Loader(
        job.description,
        job.plan,
        member.rank % job.plan.ranks,
        tensors,
        job.dtype,
        job.kv_dtype,
        backend,
        member.count_read,
        job.capacity.spread,
        job.shares_routes,
    )
