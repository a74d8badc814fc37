"""What each rank runs."""

import math
from contextlib import closing, nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from shardwise import train as core
from shardwise.autoshard.api import load
from shardwise.cli.finetune.batches import lines_by_step, micro_batches
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.cli.finetune.progress import Progress
from shardwise.distributed.lockstep import on_first_rank
from shardwise.distributed.mesh import Mesh, rank_mesh
from shardwise.errors import ShardwiseError, warn


def train(job: FinetuneJob, mesh: Mesh, **placement: Any) -> None:
    hparams, execution, output = job.request.hparams, job.request.execution, job.request.output
    model, optimizer = _prepared(job, mesh, placement)
    scheduler = LambdaLR(optimizer, lambda done: _share_of_peak_rate(done, job.warmup_steps, job.steps))
    on_first_rank(lambda: output.write_record(job.record))
    saved_step = 0
    if on_first_rank(output.recover_checkpoint):
        saved_step = core.load_checkpoint(model, optimizer, output.checkpoint, scheduler=scheduler)
        warn(f"Resuming after step {saved_step:,}.")
    order = lines_by_step(job.tokens.lines, hparams.batch_size, hparams.seed, saved_step)
    keywords, unit = {"use_cache": False}, rank_mesh(mesh).grid.rows
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        keywords["output_router_logits"] = False  # the experts' balancing loss would depend on the micro-batches
    with nullcontext() if mesh.rank else closing(Progress(output.logs, saved_step, job.steps)) as progress:
        for step in range(saved_step + 1, job.steps + 1):
            sequences = list(job.tokens.read(next(order)))
            batches = micro_batches(sequences, execution.micro_batch_size or 1, mesh.dp_rank, mesh.dp, unit)
            loss = float(core.forward_backward(model, [each | keywords for each in batches], weight=_trained_tokens))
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


def _trained_tokens(batch: dict[str, Any]) -> int:
    return int(batch["labels"][:, 1:].ne(-100).sum())


def _prepared(job: FinetuneJob, mesh: Mesh, placement: dict[str, Any]) -> tuple[Any, Any]:
    """In eval mode: dropout's masks would depend on the mesh and the micro-batches, and so would the result."""
    hparams, execution = job.request.hparams, job.request.execution
    model = load(job.request.model, mesh=mesh, dtype=hparams.dtype, **job.request.loading, **placement)
    torch.manual_seed(hparams.seed)
    if rank := hparams.lora_rank:
        core.add_lora(model, r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM")
    return core.prepare(
        model.eval(),
        lambda parameters: torch.optim.AdamW(parameters, hparams.peak_rate, weight_decay=0),
        zero=execution.zero,
        mixed_precision=hparams.mixed_precision,
        activation_checkpointing=execution.activation_checkpointing,
        sequence_parallel=execution.sequence_parallel,
    )


def _share_of_peak_rate(done: int, warmup_steps: int, steps: int) -> float:
    return done / warmup_steps if done < warmup_steps else (steps - done) / (steps - warmup_steps)


def _not_finite(job: FinetuneJob, step: int, loss: float, norm: float, saved_step: int) -> ShardwiseError:
    checkpoint = job.request.output.checkpoint
    kept = f"{checkpoint} holds step {saved_step:,}." if saved_step else "No checkpoint had been saved."
    return ShardwiseError(
        f"At step {step:,} the loss is {loss:.4g} and the gradient's norm is {norm:.4g}, so the run has stopped. "
        f"{kept} Try a --learning-rate below {job.request.hparams.peak_rate:g}, with another --output."
    )
