"""One rank's shard of the decoder, and of its draft."""

from collections.abc import Callable
from dataclasses import dataclass

from shardwise.backends.interface import BLOCK_TOKENS, Backend, Capacity, Forward
from shardwise.backends.worker import LoadedDecoder
from shardwise.models.adapter_loader import AdapterLoader
from shardwise.models.cache_transfer import Transfer
from shardwise.models.held_weights import Question
from shardwise.models.layers.interface import Sizing
from shardwise.models.loader import load_decoder, load_eagle, random_tensors, with_features
from shardwise.models.quantize import quantized
from shardwise.models.state_transfer import StateTransfer
from shardwise.models.weight_loader import WeightLoader
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.piece_readers import PieceReader, read_in_turn


@dataclass(frozen=True)
class ModelShard(LoadedDecoder):
    job: DecoderJob
    loader: WeightLoader

    @staticmethod
    def of(job: DecoderJob, loader: WeightLoader, forward: Forward) -> "ModelShard":
        vocab_ranges, eagle = job.plan.vocab_ranges if job.plan.is_last else (), job.spec.eagle
        token_ids = eagle.token_ids if eagle else None
        return ModelShard(
            loader.backend, forward, job.capacity, vocab_ranges, loader.rank, token_ids, bool(eagle), job, loader
        )

    def answer(self, question: Question | Transfer | StateTransfer) -> object:
        if isinstance(question, Question):
            return self.loader.read_back(question)
        if isinstance(question, StateTransfer):
            states = self.loader.states.get(question.layer)  # or another stage has them
            return states[question.name].transfer(question) if states else []
        held = self.loader.caches.get(question.layer)
        return held and held.transfer(question)

    @property
    def cache_bytes(self) -> int:
        sizing = Sizing(self.job.spec.hidden, self.job.kv_dtype, self.capacity.spread)
        per_slot = self.job.plan.cache_bytes([self.rank], sizing, self.capacity.groups)
        states = self.capacity.state_slots * self.job.plan.state_bytes(self.rank)
        return self.capacity.cache_blocks * BLOCK_TOKENS * per_slot + states


def load_shards(
    job: DecoderJob,
    rank: int,
    backend_for: Callable[[str, Capacity], Backend],
    on_read: Callable[[int], None],
    read: PieceReader = read_in_turn,
) -> list[ModelShard]:
    """The model's, and then any draft's."""

    def loader_for(job: DecoderJob, backend: Backend) -> WeightLoader:
        tensors = random_tensors(job.spec, job.plan, job.dtype) if job.tensors is None else job.tensors
        return WeightLoader(
            job.plan.tensors,
            rank,
            quantized(job.spec, tensors, job.quant_formats),
            job.dtype,
            job.kv_dtype,
            backend,
            on_read,
            job.capacity,
            job.shares_routes,
            read,
            AdapterLoader(job.adapters, backend, read) if job.adapters else None,
        )

    loader = loader_for(job, backend_for(job.dtype, job.capacity))
    decoder = load_decoder(job.spec, job.plan, loader)
    if loader.adapters:
        loader.adapters.check_all_seen(job.plan.tensors)
    if (draft := job.draft) is None:
        return [ModelShard.of(job, loader, decoder.forward)]
    is_drafting = job.plan.layers.start == 0
    of_draft = loader_for(draft, backend_for(draft.dtype, draft.capacity) if is_drafting else loader.backend)
    if eagle := draft.spec.eagle:
        decoder = with_features(decoder, job.plan, eagle, of_draft)
    if not is_drafting:
        return [ModelShard.of(job, loader, decoder.forward)]
    if eagle:
        drafting = load_eagle(draft.spec, draft.plan, of_draft, decoder).forward
    else:
        drafting = load_decoder(draft.spec, draft.plan, of_draft).forward
    return [ModelShard.of(job, loader, decoder.forward), ModelShard.of(draft, of_draft, drafting)]
