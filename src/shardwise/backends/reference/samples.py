"""The results of a step that a GPU has sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.sampling import Likeliest
from shardwise.tensors.dtypes import Array


@dataclass(frozen=True)
class TorchSamples:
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
