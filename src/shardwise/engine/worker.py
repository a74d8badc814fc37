"""A rank of the decoder, on any platform."""

from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, NoReturn

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS
from shardwise.backends.registry import PLATFORMS
from shardwise.backends.worker import Worker
from shardwise.distributed.rank_setup import Ready
from shardwise.distributed.worker.groups import join, open_ring
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.executor import Executor
from shardwise.engine.loop import Loop
from shardwise.engine.model_shard import ModelShard, load_shards
from shardwise.engine.pipeline import Stage
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.drafters import EagleDrafter, ModelDrafter
from shardwise.models.cache_transfer import Piece, Transfer, joined
from shardwise.protocol.job import DecoderJob
from shardwise.protocol.messages import CompileSome


def serve(process: RankProcess) -> NoReturn:
    setup, group = join(process)
    ring = open_ring(process, setup) if setup.grid.pp > 1 and setup.index == 0 else None
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    platform = PLATFORMS[setup.backend]
    worker: Worker = resolve_name(platform.worker)(process, setup, group)
    job: DecoderJob = process.inbox.get()
    by_rank = [load_shards(job, rank, partial(worker.backend, rank), process.count_read) for rank in worker.ranks]
    model, *drafts = zip(*by_rank, strict=True)  # each by rank
    answer = partial(_answer, worker, model)
    loop: Loop
    if job.plan.is_last:
        sampled, kind = _sampled(worker, model), EagleDrafter if job.draft and job.draft.spec.eagle else ModelDrafter
        drafter = kind(_sampled(worker, drafts[0]), drafts[0][0].capacity) if drafts else None
        executor = Executor(sampled, group, answer, drafter)
        loop = executor if setup.grid.pp == 1 else Stage(executor, group, answer, ring, setup.grid.pp)
    else:
        loop = Stage(worker.runner(model), group, answer, ring, setup.grid.pp)
    group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
    counted = Ready(sum(each.loader.weight_bytes for each in by_rank[0]), sum(each.cache_bytes for each in by_rank[0]))
    process.shared_state.passed[process.rank] = 1
    process.send(worker.held_bytes(counted))
    if setup.index > 0:
        loop.follow()
    if isinstance(loop, Stage) and job.plan.layers.start > 0:
        loop.pass_on()
    quota = platform.quota(setup.device)
    scheduler = Scheduler(job.capacity, job.spec.short_length, job.speculation, setup.grid.pp, quota)
    loop.lead(scheduler, process.inbox, process.send)


def _sampled(worker: Worker, shards: Sequence[ModelShard]) -> SampledModel:
    vocab_range = range(shards[0].vocab_range.start, shards[-1].vocab_range.stop)
    return SampledModel(worker.runner(shards), worker.group, vocab_range)


def _answer(worker: Worker, shards: Sequence[ModelShard], question: Any) -> object:
    """A process that runs all the ranks answers as one rank that holds everything would."""
    if isinstance(question, CompileSome):
        return worker.compile_some()
    if isinstance(question, list):
        return [_answer(worker, shards, each) for each in question]
    with worker.busy():
        answers: list[Any] = [shard.answer(question) for shard in shards]
    if len(shards) == 1:
        return answers[0]
    if not isinstance(question, Transfer):
        return [patch for patches in answers for patch in patches]
    if question.written is not None:
        return None
    tokens, kv_heads = len(question.blocks) * BLOCK_TOKENS, shards[0].job.spec.cache_shapes[question.layer].kv_heads
    return Piece((np.arange(tokens), slice(None), slice(None)), joined(list(filter(None, answers)), tokens, kv_heads))
