"""A rank of the engine, on any platform, and loading the decoder into it."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, Capacity
from shardwise.backends.model_runner import ModelRunner, WithoutPlaceholders
from shardwise.backends.registry import PLATFORMS
from shardwise.backends.worker import Worker
from shardwise.distributed.rank_setup import Ready
from shardwise.distributed.worker.groups import join, open_ring
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.executor import Executor
from shardwise.engine.model_shard import ModelShard, load_shards
from shardwise.engine.pipeline import Stage
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.drafters import Drafter, EagleDrafter, ModelDrafter
from shardwise.models.cache_transfer import Piece, Transfer, joined
from shardwise.protocol.draft_tree import SpeculativeConfig
from shardwise.protocol.job import DecoderJob
from shardwise.protocol.messages import CompileSome

_YOUNG_OBJECTS = 20_000


class Loaded(NamedTuple):
    model: SampledModel | ModelRunner  # which is not sampled before the last stage
    drafter: Drafter | None
    answer: Callable[[Any], object]
    held: Ready
    feature_width: int = 0  # of what its stage adds to a draft head's features


class EngineRank:
    """It is made before the job arrives."""

    def __init__(self, process: RankProcess) -> None:
        self._process = process
        self.setup, self.group = setup, group = join(process)
        self._ring = open_ring(process, setup) if setup.grid.pp > 1 and setup.index == 0 else None
        np.seterr(all="ignore")  # the sampler reports logits that are not finite
        self.worker: Worker = resolve_name(PLATFORMS[setup.backend].worker)(process, setup, group)

    def load_decoder(self, job: DecoderJob) -> Loaded:
        worker, count_read = self.worker, self._process.count_read
        with worker.loading(job.weights_identity) as read:
            by_rank = [load_shards(job, rank, partial(worker.backend, rank), count_read, read) for rank in worker.ranks]
        model, *drafts = zip(*by_rank, strict=True)  # each by rank
        sampled = _sampled(worker, model) if job.plan.is_last else _runner(worker, model)
        kind = EagleDrafter if job.draft and job.draft.spec.eagle else ModelDrafter
        drafter = kind(_sampled(worker, drafts[0]), drafts[0][0].capacity) if drafts else None
        held = Ready(sum(each.loader.weight_bytes for each in by_rank[0]), sum(each.cache_bytes for each in by_rank[0]))
        return Loaded(sampled, drafter, partial(_answer, worker, model), held, job.feature_width)

    def run(
        self,
        loaded: Loaded,
        is_first_stage: bool,
        capacity: Capacity,
        short_length: int | None,
        speculation: SpeculativeConfig | None,
    ) -> NoReturn:
        process, setup, group, (model, drafter, answer, held, width) = self._process, self.setup, self.group, loaded
        work = Executor(model, group, answer, drafter, setup.grid.tp > 1) if isinstance(model, SampledModel) else model
        if isinstance(work, Executor) and setup.grid.pp == 1:
            loop: Executor | Stage = work
        else:
            loop = Stage(work, group, answer, self._ring, setup.grid, drafter, width)
        # A step makes thousands of short-lived objects, and a full collection would walk all that torch has imported.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        group.all_gather(b"")  # shows the caller which rank is behind, should one be stuck while loading
        process.shared_state.passed[process.rank] = 1
        process.send(self.worker.held_bytes(held))
        if setup.index > 0:
            loop.follow()
        if isinstance(loop, Stage) and not is_first_stage:
            loop.pass_on()
        quota = PLATFORMS[setup.backend].quota(setup.device)
        loop.lead(Scheduler(capacity, short_length, speculation, setup.grid.pp, quota), process.inbox, process.send)


def serve(process: RankProcess) -> NoReturn:
    rank = EngineRank(process)
    job: DecoderJob = process.inbox.get()
    rank.run(rank.load_decoder(job), job.plan.layers.start == 0, job.capacity, job.spec.short_length, job.speculation)


def _runner(worker: Worker, shards: Sequence[ModelShard]) -> ModelRunner:
    runner, read_as = worker.runner(shards), shards[0].job.spec.read_as
    return WithoutPlaceholders(runner, dict(read_as)) if read_as else runner


def _sampled(worker: Worker, shards: Sequence[ModelShard]) -> SampledModel:
    vocab_range = range(shards[0].vocab_range.start, shards[-1].vocab_range.stop)
    return SampledModel(_runner(worker, shards), worker.group, vocab_range)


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
