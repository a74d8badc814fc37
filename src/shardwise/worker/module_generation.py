"""A rank of `LLM` for a family with no fast description: transformers' forward, one sequence at a time."""

import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from shardwise.backends.interface import Chunk
from shardwise.checkpoint.dtypes import Array
from shardwise.engine.executor import HostExecutor
from shardwise.engine.scheduler import Scheduler
from shardwise.modules.capturing import capturing
from shardwise.modules.tree import repeated_layers
from shardwise.ranks.member import Member
from shardwise.remote.holdings import Holdings
from shardwise.worker.holding import load_part
from shardwise.worker.joining import join


def serve(member: Member) -> NoReturn:
    setup, group = join(member)
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    model, job = load_part(member, setup, group)
    runner = _Runner(model, setup.device, job.cache_field, job.words[member.rank])
    executor = HostExecutor(
        runner.run, group, job.words[member.rank], runner.forget, Holdings(model, member.rank).answer
    )
    if member.rank == 0:
        executor.lead(Scheduler(job.capacity), member.inbox, member.send)
    executor.follow()


class _Runner:
    def __init__(self, model: Any, device: str, cache_field: str | None, words: range) -> None:
        self._model, self._device, self._cache_field, self._words = model, device, cache_field, words
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._layers = list(repeated_layers(model))
        self._past: dict[int, Any] = {}  # by request: the model's cache, or else the tokens so far

    def forget(self, request: int) -> None:
        self._past.pop(request, None)

    def run(self, chunks: Sequence[Chunk], captures: bool) -> tuple[Array, list[Array]]:
        logits, states = [], []
        for chunk in chunks:
            with capturing(self._model, self._layers if captures else []) as captured:
                logits.append(self._logits(chunk)[0, -chunk.outputs :, self._words.start : self._words.stop].clone())
            rows = (captured.get(name, torch.zeros(chunk.outputs, 0)) for name in self._layers if captures)
            states.append(
                [each.reshape(len(each) if each.ndim == 2 else -1, each.shape[-1])[-chunk.outputs :] for each in rows]
            )
        return _joined(logits), [_joined(layer) for layer in zip(*states, strict=True)]

    def _logits(self, chunk: Chunk) -> Any:
        past = self._past.get(chunk.request) if chunk.start else None  # a preempted request starts again
        options: dict[str, Any] = {"logits_to_keep": chunk.outputs} if self._keeps_logits else {}
        if self._cache_field is None:
            tokens = self._past[chunk.request] = (past or []) + chunk.tokens
            return self._forward(tokens, use_cache=False, **options).logits
        output = self._forward(chunk.tokens, use_cache=True, **options | {self._cache_field: past})
        self._past[chunk.request] = output[self._cache_field]
        return output.logits

    def _forward(self, tokens: list[int], **options: Any) -> Any:
        return self._model(input_ids=torch.tensor([tokens], device=self._device), return_dict=True, **options)


def _joined(tensors: Sequence[torch.Tensor]) -> Array:
    return torch.cat(list(tensors)).float().cpu().numpy()
