"""All the ranks of the fast decoder in one process, each on an XLA device. To the engine they are one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS
from shardwise.backends.xla.backend import XlaBackend
from shardwise.backends.xla.devices import Devices
from shardwise.backends.xla.program import Program
from shardwise.backends.xla.settings import Buckets, XlaSettings
from shardwise.backends.xla.steps import Steps
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import Ready
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.device_executor import DeviceExecutor, DeviceRunner
from shardwise.engine.model_shard import ModelShard, drafter_for, load_parts
from shardwise.models.cache_transfer import Piece, Transfer, joined
from shardwise.protocol.job import DecoderJob
from shardwise.protocol.messages import CompileSome


def load_on_xla(
    member: RankProcess, settings: XlaSettings, group: ProcessGroup
) -> tuple[DecoderJob, DeviceExecutor, Ready]:
    devices = Devices(settings, member.heartbeat)
    job: DecoderJob = member.inbox.get()
    by_rank = [load_parts(member, rank, job, partial(XlaBackend, devices, rank)) for rank in range(len(devices))]

    def prepare(parts: Sequence[ModelShard], prefix: str) -> Steps:
        capacity, description = parts[0].capacity, parts[0].loader.description
        program = Program(devices, [part.forward for part in parts], capacity, sums_given=not description.eagle)
        words = [np.array(part.words) if part.places is None else part.words.start + part.places for part in parts]
        buckets = Buckets(settings.buckets, capacity)
        return Steps(devices, program, words, description.vocabulary, capacity, buckets, prefix)

    model, *drafts = steps = list(map(prepare, zip(*by_rank, strict=True), ("", "draft-")))
    answers = _Answers([own[0] for own in by_rank], steps, devices)
    executor = DeviceExecutor(model, group, range(job.description.vocabulary), answers)
    for draft in drafts:
        executor.drafter = drafter_for(job, DeviceRunner(draft, group, range(draft.sampler.history_shape[1])))
    weights = [array for each in steps for array in each.program.arrays]
    caches = jax.tree.leaves([cache.pages for each in steps for cache in each.program.caches])
    return job, executor, Ready(_bytes_of(weights) // len(devices), _bytes_of(caches) // len(devices))


def _bytes_of(arrays: Sequence[jax.Array]) -> int:
    return sum({id(array): array.nbytes for array in arrays}.values())


@dataclass(frozen=True)
class _Answers:
    ranks: Sequence[ModelShard]
    steps: Sequence[Steps]
    devices: Devices

    def __call__(self, question: Any) -> object:
        if isinstance(question, CompileSome):
            return sum(each.compile_some() for each in self.steps), sum(len(each.recipes) for each in self.steps)
        if isinstance(question, list):
            return list(map(self, question))
        with self.devices.busy():  # reading and writing compile small programs
            answers = [cast(Any, rank.answer(question)) for rank in self.ranks]
        if not isinstance(question, Transfer):
            return [patch for patches in answers for patch in patches]
        if question.written is not None:
            return None
        tokens, kv_heads = len(question.blocks) * BLOCK_TOKENS, self.ranks[0].loader.description.kv_heads
        return Piece(
            (np.arange(tokens), slice(None), slice(None)), joined(list(filter(None, answers)), tokens, kv_heads)
        )
