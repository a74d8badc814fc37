"""The two kinds of step: one that ends by sampling, and one whose rows go on to a later stage of a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.cuda.block_copier import BlockCopier
from shardwise.backends.cuda.graphs import Capture
from shardwise.backends.cuda.operations import Workshop
from shardwise.backends.cuda.sampler import DeviceSampler
from shardwise.backends.cuda.step_launcher import Launcher
from shardwise.backends.interface import Capacity, Chunk, Operations, Rows
from shardwise.backends.sampling import Likeliest, Pick
from shardwise.tensors.dtypes import Array


@dataclass(frozen=True)
class Queued:
    """A step that may still be running. The next one may overwrite its logits and states, but not its tokens."""

    logits: Tensor  # [outputs, this rank's vocabulary]
    states: list[Tensor]  # the captures, then any shared rows: float32 [tokens, width]
    _sampled: Tensor
    _done: Any

    def tokens(self) -> list[int]:
        if self._done:
            self._done.synchronize()
        return self._sampled.tolist()

    def arrays(self, rows: slice, shares: bool) -> list[Array]:
        captures = self.states[:-1] if shares else self.states
        return [each[rows].float().cpu().numpy() for each in (*captures, self.logits)]

    def shared(self) -> Array:
        return self.states[-1].to("cpu", torch.float32, copy=True).numpy()

    def likeliest(self, rows: Sequence[int], count: int) -> Likeliest:
        logits = self.logits[list(rows)].float()
        scores, columns = (each.cpu().numpy() for each in logits.topk(count))
        return Likeliest(logits.logsumexp(1).tolist(), columns, scores)

    def logits_at(self, rows: Sequence[int], columns: Sequence[int]) -> list[float]:
        places = torch.tensor([rows, columns], dtype=torch.int64, device=self.logits.device)
        return self.logits[places[0], places[1]].tolist()


class Steps(Launcher):
    def __init__(
        self,
        forward: Callable[[Operations], Rows],
        workshop: Workshop,
        sampler: DeviceSampler,
        copier: BlockCopier,
        capacity: Capacity,
        capture: Capture | None,
    ) -> None:
        super().__init__(forward, workshop, copier, capacity, capture)
        self.sampler = sampler

    def start(self, chunks: Sequence[Chunk], picks: Sequence[Pick], capturing: bool = False) -> Queued:
        logits, states = self._launch(chunks, capturing, self.sampler, picks)
        sampled, done = self.sampler.sampled[: len(picks)].to("cpu", non_blocking=True, copy=True), None
        if self.card.is_real:
            done = torch.cuda.Event()
            done.record()
        return Queued(logits, states, sampled, done)

    def warm_up(self) -> None:
        for chunks in self._usual_steps():
            self.start(chunks, [Pick()] * sum(chunk.outputs for chunk in chunks)).tokens()


class UnsampledSteps(Launcher):
    """A StepRunner whose logits have no columns."""

    def __call__(self, chunks: Sequence[Chunk], capturing: bool) -> tuple[Array, list[Array]]:
        logits, states = self._launch(chunks, capturing)
        return logits.cpu().numpy(), [each.to("cpu", torch.float32, copy=True).numpy() for each in states]

    def warm_up(self) -> None:
        for chunks in self._usual_steps():
            self(chunks, False)
