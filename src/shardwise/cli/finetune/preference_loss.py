"""Direct preference optimization (DPO): https://arxiv.org/abs/2305.18290."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwise import train as core
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.cli.finetune.micro_batches import MicroBatches
from shardwise.cli.finetune.objective import Metrics
from shardwise.cli.finetune.scores import summed_losses
from shardwise.cli.finetune.token_file import Packed, TokenFile
from shardwise.cli.status import StatusLine
from shardwise.distributed.lockstep import on_first_rank
from shardwise.train.packing import Batch


class PreferenceLoss:
    """A pair's lead is the log-probability of its chosen reply, less that of its rejected one.

    The reference model enters the loss only through each pair's lead. So those are stored, and no second model is kept.
    Make this before any checkpoint is loaded.
    """

    def __init__(self, model: Any, batches: MicroBatches, job: FinetuneJob) -> None:
        self._model, self._batches, self._beta = model, batches, job.request.hparams.beta or 0
        self._first_rows = {job.eval_tokens: job.tokens.lines, job.tokens: 0}  # in the table of leads
        path = job.request.output.reference
        if not on_first_rank(path.exists):
            self._store_reference(job, path)
        self._reference = np.memmap(path, np.float32, "r")

    def backward(self, tokens: TokenFile, lines: list[int]) -> Metrics:
        reference, margins = self._reference_leads(tokens, lines), dict[int, float]()

        def mean_loss(_model: Any, batch: Batch) -> Tensor:
            chosen, rejected = self._batches.losses.by_sequence(batch).view(-1, 2).unbind(1)  # minus log-probabilities
            own = self._beta * (rejected - chosen - reference[batch["groups"]].to(chosen.device))
            margins.update(zip(batch["groups"], own.tolist(), strict=True))
            return -functional.logsigmoid(own).mean()

        batches = self._batches.own(_pairs(tokens, lines))
        core.forward_backward(self._model, batches, compute_loss=mean_loss, weight=lambda batch: len(batch["groups"]))
        sums = _sums(torch.tensor([*self._batches.mesh.world.gather_merged(margins).values()]))
        return {name: each / len(lines) for name, each in sums.items()}

    def totals(self, tokens: TokenFile, lines: list[int]) -> tuple[Metrics, int]:
        return _sums(self._beta * (self._leads(tokens, lines) - self._reference_leads(tokens, lines))), len(lines)

    def _leads(self, tokens: TokenFile, lines: list[int]) -> Tensor:
        chosen, rejected = torch.tensor(summed_losses(self._batches, _pairs(tokens, lines))).unbind(1)
        return rejected - chosen

    def _reference_leads(self, tokens: TokenFile, lines: list[int]) -> Tensor:
        return torch.from_numpy(self._reference[self._first_rows[tokens] + np.array(lines)])

    def _store_reference(self, job: FinetuneJob, path: Path) -> None:
        """Only for the lines that the run will use. Every epoch has them all, so the first one tells."""
        work: list[tuple[TokenFile, Iterable[list[int]]]] = [(job.tokens, job.schedule.first_epoch())]
        work += [(job.eval_tokens, job.evaluation_batches())]
        is_first, draft, done = not self._batches.mesh.rank, path.with_suffix(".draft"), 0
        rows = max(first + tokens.lines for tokens, first in self._first_rows.items())
        table = np.memmap(draft, np.float32, "w+", shape=rows) if is_first else None
        with closing(StatusLine()) as status:
            for tokens, lines in ((tokens, lines) for tokens, batches in work for lines in batches):
                if is_first and (status.is_due or not done):
                    status.show("Scoring the pairs with the starting model" + f": {done:,} done" * bool(done))
                leads, done = self._leads(tokens, lines), done + len(lines)
                if table is not None:
                    table[self._first_rows[tokens] + np.array(lines)] = leads.numpy()
        if table is not None:
            table.flush()
        on_first_rank(lambda: draft.replace(path))


def _pairs(tokens: TokenFile, lines: list[int]) -> list[list[Packed]]:
    return [list(tokens.read([line])) for line in lines]


def _sums(margins: Tensor) -> Metrics:
    by_pair = {"loss": -functional.logsigmoid(margins), "reward_accuracy": margins > 0, "reward_margin": margins}
    return {name: float(each.double().sum()) for name, each in by_pair.items()}
