"""`shardwise finetune`: on ranks of its own, or on those that torchrun started."""

import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli.finetune.data_source import DataOptions, DataSource
from shardwise.cli.finetune.job import FinetuneJob, FinetuneRequest, prepare_job
from shardwise.cli.finetune.output import OutputFolder
from shardwise.cli.finetune.parallel import on_first_rank_with_help
from shardwise.cli.finetune.settings import Hyperparameters, RunSettings
from shardwise.cli.flags import Keywords, Model, argument, flag
from shardwise.declarations import Group
from shardwise.distributed.collectives.process_group import has_launcher
from shardwise.errors import ShardwiseError, install_advice
from shardwise.spmd.launcher import launch


def finetune(
    model: Model,
    data: Annotated[str, argument("DATA", 'A JSON, CSV, Parquet or text file, a folder, or "owner/name" on the Hub.')],
    output: Annotated[Path, typer.Option(help="A new or empty folder for the model or adapter.")] = Path("finetuned"),
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint in --output.")] = False,
    eval_data: Annotated[
        str | None,
        flag("DATA", "Data to evaluate on, in any form that DATA may have.", rich_help_panel=Group.EVALUATION),
    ] = None,
    eval_split: Annotated[
        str | None,
        flag("NAME", "The split to evaluate on, of --eval-data or else of DATA.", rich_help_panel=Group.EVALUATION),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show an example as it would be trained, the steps and the memory.")
    ] = False,
    *,
    reading: DataOptions,
    hparams: Hyperparameters,
    execution: RunSettings,
    loading: Keywords,
) -> None:
    """Fine-tune a language model on a file of texts or chats, in full or with LoRA."""
    if find_spec("tensorboard") is None:
        raise ShardwiseError(f"finetune needs tensorboard. {install_advice('train')}")
    source = DataSource(data, loading, reading)
    execution = execution.on(int(os.environ["WORLD_SIZE"]) if has_launcher() else None)
    evaluated = None if eval_data is eval_split is None else source.for_evaluation(eval_data, eval_split)
    folder = OutputFolder(output.expanduser())
    request = FinetuneRequest(model, loading, source, folder, resume, hparams, execution, evaluated)
    if not dry_run:
        (_run_in_place if has_launcher() else _run_on_new_ranks)(request)
    elif not has_launcher() or os.environ["RANK"] == "0":
        from shardwise.cli.finetune.dry_run import show_dry_run

        show_dry_run(request)


def _run_on_new_ranks(request: FinetuneRequest) -> None:
    execution = request.execution
    with request.output.claimed(request.resume) as former:
        if job := prepare_job(request, former):
            options = {name: getattr(execution, name) for name in ("ranks", "threads", "devices", "all_reduce")}
            launch(_train_on_launched_rank, job, **options)
        _finish(request)


def _train_on_launched_rank(job: FinetuneJob) -> None:
    from shardwise.cli.finetune.worker import train
    from shardwise.distributed.mesh import Mesh

    train(job, Mesh(**job.request.execution.mesh_options))


def _run_in_place(request: FinetuneRequest) -> None:
    import torch

    from shardwise.cli.finetune.worker import train
    from shardwise.distributed.lockstep import on_first_rank
    from shardwise.distributed.mesh import Mesh

    execution = request.execution
    mesh = Mesh(**execution.mesh_options)
    if execution.threads:
        torch.set_num_threads(execution.threads)
    device = execution.devices if isinstance(execution.devices, str) else execution.devices[mesh.rank]
    with ExitStack() as held:

        def prepare() -> FinetuneJob | None:
            return prepare_job(request, held.enter_context(request.output.claimed(request.resume)))

        if job := on_first_rank_with_help(prepare):
            train(job, mesh, devices=device, all_reduce=execution.all_reduce)
        on_first_rank(lambda: _finish(request))


def _finish(request: FinetuneRequest) -> None:
    request.output.finish(request.hparams.chat_template)
    print(f"The {'adapter' if request.hparams.lora else 'model'} is in {request.output.path}")
