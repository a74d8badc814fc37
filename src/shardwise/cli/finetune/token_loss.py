"""Supervised fine-tuning's loss: the mean cross-entropy of the trained tokens."""

from typing import Any

from torch import Tensor

from shardwise import train as core
from shardwise.cli.finetune.micro_batches import MicroBatches
from shardwise.cli.finetune.objective import Metrics
from shardwise.cli.finetune.scores import summed_losses
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.train.packing import Batch, labelled_tokens


class TokenLoss:
    def __init__(self, model: Any, batches: MicroBatches) -> None:
        self._model, self._batches = model, batches

    def backward(self, tokens: TokenFile, lines: list[int]) -> Metrics:
        own = self._batches.own([[each] for each in tokens.read(lines)])
        return {"loss": float(core.forward_backward(self._model, own, compute_loss=self._mean, weight=labelled_tokens))}

    def totals(self, tokens: TokenFile, lines: list[int]) -> tuple[Metrics, int]:
        sequences = list(tokens.read(lines))
        losses = summed_losses(self._batches, [[each] for each in sequences])
        return {"loss": sum(map(sum, losses))}, sum(int((each[1:] >= 0).sum()) for each in sequences)

    def _mean(self, _model: Any, batch: Batch) -> Tensor:
        return self._batches.losses.by_sequence(batch).sum() / max(1, labelled_tokens(batch))
