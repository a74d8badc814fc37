"""The training loop that each rank runs."""

import math
from contextlib import closing
from typing import Any

from shardwise import train as core
from shardwise.cli.finetune.evaluation import BestWeights, evaluate
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.cli.finetune.micro_batches import MicroBatches
from shardwise.cli.finetune.model_setup import set_up
from shardwise.cli.finetune.preference_loss import PreferenceLoss
from shardwise.cli.finetune.progress import Progress
from shardwise.cli.finetune.token_loss import TokenLoss
from shardwise.distributed.lockstep import on_first_rank
from shardwise.distributed.mesh import Mesh
from shardwise.errors import ShardwiseError
from shardwise.logger import warn


def train(job: FinetuneJob, mesh: Mesh, **placement: Any) -> None:
    hparams, execution, output = job.request.hparams, job.request.execution, job.request.output
    schedule, steps = job.schedule, job.schedule.steps
    model, optimizer, scheduler = set_up(job, mesh, placement)
    on_first_rank(lambda: output.write_record(job.record))
    batches = MicroBatches(model, job.request)
    objective = PreferenceLoss(model, batches, job) if job.tokens.is_preference else TokenLoss(model, batches)
    kept, saved_step, first_loss = BestWeights(job, model), 0, math.inf
    if on_first_rank(output.recover_checkpoint):
        saved_step = core.load_checkpoint(model, optimizer, output.checkpoint, scheduler=scheduler)
        warn(f"Resuming after step {saved_step:,}.")
    with closing(Progress(None if mesh.rank else output.logs, saved_step, steps)) as progress:
        if job.request.evaluates and not saved_step and not job.tokens.is_preference:  # DPO's is always log 2
            progress.add_evaluation(0, metrics := evaluate(job, objective))
            first_loss = metrics["loss"]
        for step, lines in enumerate(schedule.lines_by_step(saved_step), saved_step + 1):
            metrics = objective.backward(job.tokens, lines)
            norm = float(core.clip_grad_norm(model, hparams.max_grad_norm or math.inf))
            if not math.isfinite(metrics["loss"] + norm):
                on_first_rank(progress.close)  # before an error ends them all
                raise _not_finite(job, step, metrics["loss"], norm, saved_step)
            metrics |= {"grad_norm": norm, "learning_rate": float(scheduler.get_last_lr()[0])}
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            progress.add(step, sum(map(len, job.tokens.read(lines))), metrics)
            if job.request.evaluates and (step % schedule.eval_steps == 0 or step == steps):
                metrics = evaluate(job, objective)
                if not hparams.keep_last:
                    kept.offer(step, metrics["loss"])
                progress.add_evaluation(step, metrics)
            if step % execution.save_steps == 0 and step < steps:
                progress.flush()
                core.save_checkpoint(model, optimizer, output.checkpoint, scheduler=scheduler, data_position=step)
                saved_step = step
        if kept.best:
            progress.say(f"Keeping step {kept.best.step:,}, which has the lowest evaluation loss: {kept.best.loss:.4f}")
            if kept.best.loss > first_loss:
                progress.say(f"It was {first_loss:.4f} before training, which is better. Try a lower --learning-rate.")
    if best := kept.best:
        on_first_rank(lambda: output.folder_of(best).rename(output.saved))
    else:
        core.save_pretrained(model, output.saved)


def _not_finite(job: FinetuneJob, step: int, loss: float, norm: float, saved_step: int) -> ShardwiseError:
    checkpoint = job.request.output.checkpoint
    kept = f"{checkpoint} holds step {saved_step:,}." if saved_step else "No checkpoint had been saved."
    return ShardwiseError(
        f"At step {step:,} the loss is {loss:.4g} and the gradient's norm is {norm:.4g}, so the run has stopped. "
        f"{kept} Try a --learning-rate below {job.request.hparams.learning_rate:g}, with another --output."
    )
