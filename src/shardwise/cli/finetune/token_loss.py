"""Supervised fine-tuning's loss: the mean cross-entropy of the trained tokens."""

from typing import Any

from shardwise import train as core
from shardwise.cli.finetune.batches import micro_batches
from shardwise.cli.finetune.settings import RunSettings
from shardwise.cli.finetune.token_file import Packed
from shardwise.distributed.mesh import Mesh, rank_mesh


class TokenLoss:
    """Every rank makes each call, with the sequences of all the replicas."""

    def __init__(self, model: Any, mesh: Mesh, execution: RunSettings) -> None:
        self._model, self._mesh, self._size = model, rank_mesh(mesh), execution.micro_batch_size or 1
        self._keywords = {"use_cache": False}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._keywords["output_router_logits"] = False  # the experts' balancing loss depends on the micro-batches

    def backward(self, sequences: list[Packed]) -> float:
        """Accumulates the loss's gradient, and returns the loss."""
        return float(core.forward_backward(self._model, self._own_batches(sequences), weight=_trained_tokens))

    def _own_batches(self, sequences: list[Packed]) -> list[dict[str, Any]]:
        mesh = self._mesh
        batches = micro_batches(sequences, self._size, mesh.dp_rank, mesh.dp, mesh.grid.rows)
        return [each | self._keywords for each in batches]


def _trained_tokens(batch: dict[str, Any]) -> int:
    return int(batch["labels"][:, 1:].ne(-100).sum())
