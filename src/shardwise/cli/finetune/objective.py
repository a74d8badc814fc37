"""What the training loop asks of a loss. Every rank makes each call, with the lines of all the replicas."""

from typing import Protocol

from shardwise.cli.finetune.token_file import TokenFile

Metrics = dict[str, float]  # "loss", and others to report


class Objective(Protocol):
    def backward(self, tokens: TokenFile, lines: list[int]) -> Metrics:
        """Accumulates the gradient of the mean loss."""

    def totals(self, tokens: TokenFile, lines: list[int]) -> tuple[Metrics, int]:
        """Without gradients: the metrics' sums, and the count that makes means of them."""
