"""Supervised fine-tuning's loss: the mean cross-entropy of the trained tokens."""

from typing import Any

from torch import Tensor

from shardwise import train as core
from shardwise.cli.finetune.micro_batches import MicroBatches
from shardwise.cli.finetune.token_file import Packed
from shardwise.train.packing import Batch, labelled_tokens


class TokenLoss:
    """Every rank makes each call, with the sequences of all the replicas."""

    def __init__(self, model: Any, batches: MicroBatches) -> None:
        self._model, self._batches = model, batches

    def backward(self, sequences: list[Packed]) -> float:
        """Accumulates the loss's gradient, and returns the loss."""
        own = self._batches.own([[each] for each in sequences])
        return float(core.forward_backward(self._model, own, compute_loss=self._mean, weight=labelled_tokens))

    def _mean(self, _model: Any, batch: Batch) -> Tensor:
        return self._batches.losses.by_sequence(batch).sum() / max(1, labelled_tokens(batch))
