"""One rank's part of the fast decoder, and of its draft."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardwise.backends.cpu.weight_layout import cache_bytes_per_token
from shardwise.backends.interface import BLOCK_TOKENS, Backend, Capacity, Operations, Rows
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.model_runner import Runner
from shardwise.engine.speculative.drafters import Drafter, EagleDrafter, ModelDrafter
from shardwise.models.cache_transfer import Transfer
from shardwise.models.loader import Loader, random_tensors
from shardwise.models.quantize import quantized
from shardwise.models.weight_reader import Question
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.dtypes import Array


class ModelShard(NamedTuple):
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


def load_parts(
    member: RankProcess, rank: int, job: DecoderJob, backend_for: Callable[[str, Capacity], Backend]
) -> list[ModelShard]:
    loader = _loader(member, rank, job, backend_for(job.dtype, job.capacity))
    decoder = loader.load()
    if job.draft is None:
        return [ModelShard(loader, decoder.forward, job.capacity)]
    of_draft = _loader(member, rank, job.draft, backend_for(job.draft.dtype, job.draft.capacity))
    decoder, draft = of_draft.load_head(decoder) if job.draft.description.eagle else (decoder, of_draft.load())
    return [ModelShard(loader, decoder.forward, job.capacity), ModelShard(of_draft, draft.forward, job.draft.capacity)]


def drafter_for(job: DecoderJob, runner: Runner) -> Drafter:
    assert job.draft
    return (EagleDrafter if job.draft.description.eagle else ModelDrafter)(runner, job.capacity)


def _loader(member: RankProcess, rank: int, job: DecoderJob, backend: Backend) -> Loader:
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    tensors = quantized(job.description, tensors, job.codings)
    return Loader(
        job.description,
        job.plan,
        rank,
        tensors,
        job.dtype,
        job.kv_dtype,
        backend,
        member.count_read,
        job.capacity.spread,
        job.shares_routes,
    )
