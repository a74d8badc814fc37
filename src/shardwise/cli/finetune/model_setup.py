"""The model, optimizer and scheduler that a run's settings describe."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from shardwise import train as core
from shardwise.autoshard.api import load
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.distributed.mesh import Mesh


def set_up(job: FinetuneJob, mesh: Mesh, placement: dict[str, Any]) -> tuple[Any, Any, Any]:
    """In eval mode: dropout's masks would depend on the mesh and the micro-batches, and so would the result."""
    hparams, execution = job.request.hparams, job.request.execution
    model = load(job.request.model, mesh=mesh, dtype=hparams.dtype, **job.request.loading, **placement)
    torch.manual_seed(hparams.seed)
    if rank := hparams.lora_rank:
        core.add_lora(model, r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM")
    model, optimizer = core.prepare(
        model.eval(),
        lambda parameters: torch.optim.AdamW(parameters, hparams.peak_rate, weight_decay=0),
        zero=execution.zero,
        mixed_precision=hparams.mixed_precision,
        activation_checkpointing=execution.activation_checkpointing,
        sequence_parallel=execution.sequence_parallel,
    )
    return model, optimizer, LambdaLR(optimizer, lambda done: _share_of_peak_rate(done, job.warmup_steps, job.steps))


def _share_of_peak_rate(done: int, warmup_steps: int, steps: int) -> float:
    return done / warmup_steps if done < warmup_steps else (steps - done) / (steps - warmup_steps)
