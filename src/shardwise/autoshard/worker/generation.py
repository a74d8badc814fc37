"""A rank of `LLM` for a model that runs on its own code."""

import gc
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from torch import Tensor

from shardwise.autoshard.modules.held_weight import matrix_uses
from shardwise.autoshard.modules.skeleton import Skeleton, weight_bytes
from shardwise.autoshard.protocol.generation_job import GenerationJob
from shardwise.autoshard.protocol.messages import ShardRequests
from shardwise.autoshard.runner.lockstep import Lockstep, LockstepKernels
from shardwise.autoshard.runner.mixers import in_turn, with_short_chunks
from shardwise.autoshard.runner.own_cache import OwnCacheRunner
from shardwise.autoshard.runner.packed import PackedForward, PackedRunner, first_chunk
from shardwise.autoshard.runner.with_images import WithImages
from shardwise.autoshard.worker.torch_setup import set_up_torch
from shardwise.autoshard.worker.verifier import guarding
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.backends.cpu.weight_layout import cache_bytes_per_token
from shardwise.backends.interface import BLOCK_TOKENS
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import Pick
from shardwise.backends.worker import LoadedModule, Worker
from shardwise.distributed.collectives.process_group import share_other_generators
from shardwise.distributed.rank_setup import Ready
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.speculative.drafters import ModelDrafter
from shardwise.engine.worker import EngineRank, Loaded
from shardwise.sharding.regions import Split


def serve(process: RankProcess) -> NoReturn:
    gc.disable()  # imports make many lasting objects
    rank = EngineRank(process)
    set_up_torch(rank.setup)
    import_module("transformers.modeling_utils")  # seconds, which pass while the caller probes
    job: GenerationJob = process.inbox.get()
    model = _Shard(job, rank.worker, process.count_read)
    held, drafter = model.held, None
    if job.draft:
        drafting: SampledModel | ModelRunner
        if isinstance(job.draft, GenerationJob):
            draft = _Shard(job.draft, rank.worker, process.count_read)
            drafting, of_draft = SampledModel(draft.runner, rank.group, draft.vocab_range), draft.held
        else:
            drafting, _, _, of_draft, _ = rank.load_decoder(job.draft)
        assert isinstance(drafting, SampledModel)
        drafter = ModelDrafter(drafting, job.draft.capacity)
        held = Ready(held.weight_bytes + of_draft.weight_bytes, held.cache_bytes + of_draft.cache_bytes)
    gc.freeze()
    gc.enable()
    share_other_generators(rank.group)
    sampled = SampledModel(model.runner, rank.group, model.vocab_range)
    loaded = Loaded(model.runner if job.cut.later else sampled, drafter, model.answer, held)
    rank.run(loaded, not job.cut.earlier, job.capacity, job.short_length, job.speculation)


class _Shard:
    def __init__(self, job: GenerationJob, worker: Worker, count_read: Callable[[int], None]) -> None:
        self._job, self._worker = job, worker
        self._forward: PackedForward | None = None
        index, device = worker.setup.index, worker.setup.device
        self.vocab_range, self._cache_bytes = job.vocab_ranges[index], 0
        backend: Any = worker.backend(index, job.dtype, job.capacity)
        self._kernels = kernels = backend.for_tensors()
        self._run_all = in_turn
        # A GPU waits for its launches, and not for its weights.
        if device == "cpu" and (job.route.mixers or job.route.interleaves):
            lockstep = Lockstep()
            kernels, self._run_all = LockstepKernels(kernels, lockstep), lockstep.run
        skeleton = Skeleton.unpickled(job.skeleton)
        skeleton.sources = dict(job.tensors or skeleton.sources)
        if device == "cpu":  # a GPU may have fused kernels for the scan
            with_short_chunks(skeleton.module)
        self._withheld = job.cut.withheld(skeleton.module)
        with guarding(skeleton.module, job.plan, is_sealed=True):
            self._model = skeleton.fill(
                *(job.plan, index, device, lambda partial, *_: kernels.all_reduce(partial), count_read, self._at_head),
                narrow=lambda name, selection: None if name in self._withheld else selection,
                kernels=kernels,
                in_engine=True,
            )
        worker.check_matrices(self._kernels, matrix_uses(self._model))
        worker.group.all_gather(b"")  # a rank that is still loading would leave the others' all-reduce spinning
        self._reader = WeightReader(self._model, index)
        with worker.first_steps():
            self.runner = self._runner()
        self.held = Ready(weight_bytes(self._model, self._withheld), self._cache_bytes)

    def answer(self, requests: ShardRequests) -> Any:
        """Only about the tensors of its stage."""
        if getattr(requests.get(self._worker.setup.index), "name", None) in self._withheld:
            return None
        answer = self._reader.answer(requests)
        return {k: v for k, v in answer.items() if k not in self._withheld} if isinstance(answer, dict) else answer

    def _runner(self) -> ModelRunner:
        job, device, group = self._job, self._worker.setup.device, self._worker.group
        own_cache = partial(OwnCacheRunner, self._model, job.route, self.vocab_range, device, group, self._run_all)
        if not job.route.is_packed:
            return own_cache()
        return WithImages(self._packed_runner(), own_cache()) if job.takes_images else self._packed_runner()

    def _packed_runner(self) -> ModelRunner:
        job, capacity = self._job, self._job.capacity
        forward = PackedForward(
            self._model, job.route, job.cut, self.vocab_range, self._worker.setup.device, self._run_all
        )
        self._forward = forward
        forward.without_cache([0])
        shapes = forward.attention.allocate(self._kernels.backend, capacity.groups, job.kv_dtype)
        per_token = sum(cache_bytes_per_token(*shape, job.kv_dtype) for shape in shapes)
        self._cache_bytes = capacity.cache_blocks * BLOCK_TOKENS * per_token
        sampled_ranges = () if job.cut.later or job.takes_images else job.vocab_ranges
        module = LoadedModule(self._kernels, forward, sampled_ranges, not job.route.mixers, forward.attention.layers)
        runner = PackedRunner(forward, self._worker.module_runner(module))
        # This shows the backend every cache, whose blocks it may have to copy, and records the commonest step.
        if not isinstance(result := runner.run([first_chunk([0], len(capacity.groups))], picks=[Pick()]), Logits):
            result.tokens()
        return runner

    def _at_head(self, own_logits: Tensor, split: Split) -> None:
        if self._forward and split is self._job.plan.splits.get(f"{self._job.route.head}.weight"):
            self._forward.end_with(own_logits)
