"""The model, optimizer and scheduler that a run's settings describe."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from shardwise import train as core
from shardwise.autoshard.api import load
from shardwise.cli.finetune.job import FinetuneJob
from shardwise.cli.finetune.settings import Hyperparameters
from shardwise.distributed.mesh import Mesh


def set_up(job: FinetuneJob, mesh: Mesh, placement: dict[str, Any]) -> tuple[Any, Any, Any]:
    """In eval mode: dropout's masks would depend on the mesh and the micro-batches, and so would the result."""
    hparams, execution = job.request.hparams, job.request.execution
    model = load(job.request.model, mesh=mesh, **hparams.load_options, **job.request.loading, **placement)
    torch.manual_seed(hparams.seed)
    if hparams.lora:
        settings = {"r": hparams.lora_rank, "lora_alpha": hparams.lora_alpha, "use_rslora": hparams.rslora}
        core.add_lora(
            model, target_modules=hparams.lora_targets, use_dora=hparams.dora, task_type="CAUSAL_LM", **settings
        )
    model, optimizer = core.prepare(
        model.eval(),
        partial(_adamw, model, hparams),
        zero=execution.zero,
        mixed_precision=hparams.mixed_precision,
        activation_checkpointing=bool(execution.activation_checkpointing),
        sequence_parallel=execution.sequence_parallel,
    )
    name = "constant_with_warmup" if hparams.lr_scheduler == "constant" else hparams.lr_scheduler
    return model, optimizer, transformers.get_scheduler(name, optimizer, job.schedule.warmup_steps, job.schedule.steps)


def _adamw(model: nn.Module, hparams: Hyperparameters, parameters: list[nn.Parameter]) -> torch.optim.AdamW:
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if hparams.weight_decay:
        trainer: Any = transformers.Trainer
        names = set(trainer.get_decay_parameter_names(None, model))
        decayed = {each for name, each in model.named_parameters() if name in names}
        groups = [
            {"params": [each for each in parameters if each in decayed], "weight_decay": hparams.weight_decay},
            {"params": [each for each in parameters if each not in decayed]},
        ]
    return torch.optim.AdamW(groups, hparams.learning_rate or 0, weight_decay=0)
