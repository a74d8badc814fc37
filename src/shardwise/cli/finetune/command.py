"""`shardwise finetune`."""

from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli.finetune.job import FinetuneRequest
from shardwise.cli.finetune.output import OutputFolder
from shardwise.cli.finetune.runner import run
from shardwise.cli.finetune.settings import Hyperparameters, RunSettings
from shardwise.cli.flags import Keywords, Model


def finetune(
    model: Model,
    data: Annotated[
        Path, typer.Argument(help='A JSONL file, with "text" or "messages" on each line.', show_default=False)
    ],
    output: Annotated[Path, typer.Option(help="A new or empty folder for the model or adapter.")] = Path("finetuned"),
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint in --output.")] = False,
    *,
    hparams: Hyperparameters,
    execution: RunSettings,
    loading: Keywords,
) -> None:
    """Fine-tune a language model on a file of texts or chats, in full or with LoRA."""
    folder = OutputFolder(output.expanduser())
    run(FinetuneRequest(model, loading, data.expanduser(), folder, resume, hparams, execution))
