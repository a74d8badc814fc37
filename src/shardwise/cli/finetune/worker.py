"""The training loop that each rank runs."""

import math
from contextlib import closing, nullcontext
from typing import Any

from shardwise import train as core
from shardwise.cli.finetune.batches import lines_by_step
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.cli.finetune.micro_batches import MicroBatches
from shardwise.cli.finetune.model_setup import set_up
from shardwise.cli.finetune.progress import Progress
from shardwise.cli.finetune.token_loss import TokenLoss
from shardwise.distributed.lockstep import on_first_rank
from shardwise.distributed.mesh import Mesh
from shardwise.errors import ShardwiseError, warn


def train(job: FinetuneJob, mesh: Mesh, **placement: Any) -> None:
    hparams, execution, output = job.request.hparams, job.request.execution, job.request.output
    model, optimizer, scheduler = set_up(job, mesh, placement)
    objective = TokenLoss(model, MicroBatches(model, execution.micro_batch_size, hparams.max_length))
    on_first_rank(lambda: output.write_record(job.record))
    saved_step = 0
    if on_first_rank(output.recover_checkpoint):
        saved_step = core.load_checkpoint(model, optimizer, output.checkpoint, scheduler=scheduler)
        warn(f"Resuming after step {saved_step:,}.")
    order = lines_by_step(job.tokens.lines, hparams.batch_size, hparams.seed, saved_step)
    with nullcontext() if mesh.rank else closing(Progress(output.logs, saved_step, job.steps)) as progress:
        for step in range(saved_step + 1, job.steps + 1):
            sequences = list(job.tokens.read(next(order)))
            loss = objective.backward(sequences)
            norm = float(core.clip_grad_norm(model, hparams.max_grad_norm or math.inf))
            if not math.isfinite(loss + norm):
                on_first_rank(progress.close if progress else lambda: None)  # before an error ends them all
                raise _not_finite(job, step, loss, norm, saved_step)
            rate = float(scheduler.get_last_lr()[0])
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if progress:
                progress.add(step, sum(map(len, sequences)), loss, norm, rate)
            if step % execution.save_steps == 0 and step < job.steps:
                if progress:
                    progress.flush()
                core.save_checkpoint(model, optimizer, output.checkpoint, scheduler=scheduler, data_position=step)
                saved_step = step
    core.save_pretrained(model, output.saved)


def _not_finite(job: FinetuneJob, step: int, loss: float, norm: float, saved_step: int) -> ShardwiseError:
    checkpoint = job.request.output.checkpoint
    kept = f"{checkpoint} holds step {saved_step:,}." if saved_step else "No checkpoint had been saved."
    return ShardwiseError(
        f"At step {step:,} the loss is {loss:.4g} and the gradient's norm is {norm:.4g}, so the run has stopped. "
        f"{kept} Try a --learning-rate below {job.request.hparams.peak_rate:g}, with another --output."
    )
