"""Measuring the loss on lines that are not trained on, and keeping the weights with the lowest."""

import math
from collections import Counter
from typing import Any

from shardwise import train as core
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.cli.finetune.objective import Metrics, Objective
from shardwise.cli.finetune.output import Best
from shardwise.distributed.lockstep import on_first_rank


def evaluate(job: FinetuneJob, objective: Objective) -> Metrics:
    """Means over all the lines at once, however they are batched."""
    sums, count = Counter[str](), 0
    for lines in job.evaluation_batches():
        totals, weight = objective.totals(job.eval_tokens, lines)
        sums.update(totals)
        count += weight
    return {name: each / count for name, each in sums.items()}


class BestWeights:
    """They are saved when they are found, so after a kill they may be of a later step than the checkpoint's.

    That does no harm, since the steps between are taken again with the same results.
    """

    def __init__(self, job: FinetuneJob, model: Any) -> None:
        self._job, self._model, self._output = job, model, job.request.output
        self.best = on_first_rank(lambda: self._output.recover_best(job.record))

    def offer(self, step: int, loss: float) -> None:
        if not loss < (self.best.loss if self.best else math.inf):
            return
        self.best = best = Best(step, loss)
        core.save_pretrained(self._model, self._output.folder_of(best))
        on_first_rank(lambda: self._output.adopt_best(self._job.record, best))
