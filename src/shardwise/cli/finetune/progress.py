"""Reporting each step: on standard error, and to TensorBoard."""

import time
from datetime import timedelta
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from shardwise.cli.status import StatusLine


class Progress:
    def __init__(self, logs: Path, done: int, steps: int) -> None:
        # TensorBoard hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(logs), purge_step=done + 1, flush_secs=10)
        self._line, self._done_before, self._steps, self._tokens = StatusLine(), done, steps, 0
        self._started = self._last = time.monotonic()

    def add(self, step: int, tokens: int, loss: float, norm: float, rate: float) -> None:
        previous, self._last = self._last, time.monotonic()
        speed = tokens / (self._last - previous)
        for name, value in {"loss": loss, "grad_norm": norm, "learning_rate": rate, "tokens_per_second": speed}.items():
            self._writer.add_scalar(f"train/{name}", value, step)
        self._tokens += tokens
        if self._line.is_due or step in (self._done_before + 1, self._steps):
            seconds = self._last - self._started
            parts = [f"Step {step:,} of {self._steps:,}", f"loss {loss:.4f}", f"{self._tokens / seconds:,.0f} tokens/s"]
            left = timedelta(seconds=round(seconds / (step - self._done_before) * (self._steps - step)))
            self._line.show(", ".join(parts) + f", {left} left" * (step < self._steps))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
        self._line.close()
