"""One rank's shard of the decoder, and of its draft."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardwise.backends.interface import BLOCK_TOKENS, Backend, Capacity, Operations, Rows
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.speculative.drafters import Drafter, EagleDrafter, ModelDrafter
from shardwise.models.cache_transfer import Transfer
from shardwise.models.held_weights import Question
from shardwise.models.layers.interface import Sizing
from shardwise.models.loader import load_decoder, load_eagle, random_tensors
from shardwise.models.quantize import quantized
from shardwise.models.weight_loader import WeightLoader
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.dtypes import Array


class ModelShard(NamedTuple):
    """The model or its draft."""

    job: DecoderJob
    loader: WeightLoader
    forward: Callable[[Operations], Rows]

    @property
    def capacity(self) -> Capacity:
        return self.job.capacity

    def answer(self, question: Question | list[Question] | Transfer) -> object:
        if isinstance(question, list):
            return list(map(self.answer, question))
        if isinstance(question, Question):
            return self.loader.read_back(question)
        held = self.loader.caches.get(question.layer)
        return held and held.transfer(question)

    @property
    def cache_bytes(self) -> int:
        sizing = Sizing(self.job.spec.hidden, self.job.kv_dtype, self.capacity.spread)
        per_slot = self.job.plan.cache_bytes([self.loader.rank], sizing, self.capacity.groups)
        return self.capacity.cache_blocks * BLOCK_TOKENS * per_slot

    @property
    def backend(self) -> Any:
        return self.loader.backend

    @property
    def vocab_range(self) -> range:
        return self.job.plan.vocab_ranges[self.loader.rank]

    @property
    def places(self) -> Array | None:
        """Of its logits within its vocab_range, where it scores only some."""
        eagle, own = self.job.spec.eagle, self.vocab_range
        if eagle is None or eagle.token_ids is None:
            return None
        return np.array([token - own.start for token in eagle.token_ids if token in own], np.int64)


def load_shards(
    process: RankProcess, rank: int, job: DecoderJob, backend_for: Callable[[str, Capacity], Backend]
) -> list[ModelShard]:
    loader = _loader(process, rank, job, backend_for(job.dtype, job.capacity))
    decoder = load_decoder(job.spec, job.plan, loader)
    if (draft := job.draft) is None:
        return [ModelShard(job, loader, decoder.forward)]
    of_draft = _loader(process, rank, draft, backend_for(draft.dtype, draft.capacity))
    if draft.spec.eagle:
        decoder, head = load_eagle(draft.spec, draft.plan, of_draft, decoder)
        drafting = head.forward
    else:
        drafting = load_decoder(draft.spec, draft.plan, of_draft).forward
    return [ModelShard(job, loader, decoder.forward), ModelShard(draft, of_draft, drafting)]


def drafter_for(job: DecoderJob, runner: SampledModel) -> Drafter:
    assert job.draft
    return (EagleDrafter if job.draft.spec.eagle else ModelDrafter)(runner, job.capacity)


def _loader(process: RankProcess, rank: int, job: DecoderJob, backend: Backend) -> WeightLoader:
    tensors = random_tensors(job.plan, job.dtype) if job.tensors is None else job.tensors
    tensors = quantized(job.spec, tensors, job.quant_formats)
    return WeightLoader(
        job.plan.tensors,
        rank,
        tensors,
        job.dtype,
        job.kv_dtype,
        backend,
        process.count_read,
        job.capacity.spread,
        job.capacity.groups,
        job.shares_routes,
    )
