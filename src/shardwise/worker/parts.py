"""One rank's part of the fast decoder, and of its draft."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardwise.backends.cpu.packing import cache_bytes_per_token
from shardwise.backends.interface import BLOCK_TOKENS, Backend, Capacity, Operations, Rows
from shardwise.checkpoint.dtypes import Array
from shardwise.decoder.caches import Transfer
from shardwise.decoder.loading import Loader, random_tensors
from shardwise.decoder.quantizing import quantized
from shardwise.decoder.unloading import Question
from shardwise.engine.drafters import Drafter, EagleDrafter, ModelDrafter
from shardwise.engine.messages import Job
from shardwise.engine.runners import Runner
from shardwise.ranks.member import Member


class Part(NamedTuple):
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


def load_parts(member: Member, rank: int, job: Job, backend_for: Callable[[str, Capacity], Backend]) -> list[Part]:
    loader = _loader(member, rank, job, backend_for(job.dtype, job.capacity))
    decoder = loader.load()
    if job.draft is None:
        return [Part(loader, decoder.forward, job.capacity)]
    of_draft = _loader(member, rank, job.draft, backend_for(job.draft.dtype, job.draft.capacity))
    decoder, draft = of_draft.load_head(decoder) if job.draft.description.eagle else (decoder, of_draft.load())
    return [Part(loader, decoder.forward, job.capacity), Part(of_draft, draft.forward, job.draft.capacity)]


def drafter_for(job: Job, runner: Runner) -> Drafter:
    assert job.draft
    return (EagleDrafter if job.draft.description.eagle else ModelDrafter)(runner, job.capacity)


def _loader(member: Member, rank: int, job: Job, backend: Backend) -> Loader:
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
