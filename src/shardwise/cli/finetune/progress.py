"""Reporting each step and each evaluation: on standard error, and to TensorBoard."""

import time
from datetime import timedelta
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from shardwise.cli.finetune.objective import Metrics
from shardwise.cli.status import StatusLine


class Progress:
    """Without `logs` it is silent, as on all ranks but the first."""

    def __init__(self, logs: Path | None, done: int, steps: int) -> None:
        # TensorBoard hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(logs), purge_step=done and done + 1, flush_secs=10) if logs else None
        self._line, self._done_before, self._steps, self._tokens = StatusLine(), done, steps, 0
        self._started = self._last = time.monotonic()

    def add(self, step: int, tokens: int, metrics: Metrics) -> None:
        previous, self._last = self._last, time.monotonic()
        self._log("train", step, metrics | {"tokens_per_second": tokens / (self._last - previous)})
        self._tokens += tokens
        if self._writer and (self._line.is_due or step in (self._done_before + 1, self._steps)):
            seconds = self._last - self._started
            parts = [f"Step {step:,} of {self._steps:,}", _shown(metrics), f"{self._tokens / seconds:,.0f} tokens/s"]
            left = timedelta(seconds=round(seconds / (step - self._done_before) * (self._steps - step)))
            self._line.show(", ".join(parts) + f", {left} left" * (step < self._steps))

    def add_evaluation(self, step: int, metrics: Metrics) -> None:
        self._log("eval", step, metrics)
        self.say(f"Evaluation {f'after step {step:,}' if step else 'before training'}: {_shown(metrics)}")
        self._last = time.monotonic()
        if not step:
            self._started = self._last

    def say(self, text: str) -> None:
        """On a line that stays."""
        if self._writer:
            self._line.close()
            (line := StatusLine()).show(text)
            line.close()

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._line.close()

    def _log(self, group: str, step: int, metrics: Metrics) -> None:
        if self._writer:
            for name, value in metrics.items():
                self._writer.add_scalar(f"{group}/{name}", value, step)


def _shown(metrics: Metrics) -> str:
    accuracy = metrics.get("reward_accuracy")
    return f"loss {metrics['loss']:.4f}" + ("" if accuracy is None else f", accuracy {accuracy:.0%}")
