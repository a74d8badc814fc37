"""The flags of `shardwise finetune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.finetune.job import Request
from shardwise.cli.finetune.output import Output
from shardwise.cli.finetune.runner import run
from shardwise.cli.finetune.settings import Execution, Recipe
from shardwise.cli.flags import Keywords, Model


def _training(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Training")


def _ranks(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Model and ranks")


def finetune(
    model: Model,
    data: Annotated[Path, typer.Argument(help="A file of JSON lines, each with text or messages.", show_default=False)],
    output: Annotated[Path, typer.Option(help="A new or empty folder for the result.")] = Path("finetuned"),
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in --output.")] = False,
    save_steps: Annotated[int, typer.Option(help="Steps between checkpoints.")] = 100,
    epochs: Annotated[float | None, _training("Passes over the data (1).")] = None,
    steps: Annotated[int | None, _training("Optimizer steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, _training("Lines in a step, on all replicas together.")] = 16,
    learning_rate: Annotated[float | None, _training("At its peak (2e-5, or 2e-4 with --lora).")] = None,
    warmup_steps: Annotated[int | None, _training("Steps until the peak (a twentieth of all).")] = None,
    max_grad_norm: Annotated[float, _training("Clip the gradient to this norm. 0 does not clip.")] = 1.0,
    max_length: Annotated[int | None, _training("Cut longer lines (2048 tokens, or the context if less).")] = None,
    seed: Annotated[int, _training("For the order of the lines, and LoRA's first weights.")] = 0,
    lora: Annotated[bool, _training("Train a LoRA adapter, and leave the model as it is.", "--lora")] = False,
    lora_rank: Annotated[int | None, _training("The adapter's rank (16).")] = None,
    chat_template: Annotated[str | None, _training("A Jinja file, or a template, in place of the model's.")] = None,
    mixed_precision: Annotated[str | None, _training("bf16: compute in bfloat16, and update in float32.")] = None,
    tp: Annotated[int | None, _ranks("The ranks that split each layer (1).")] = None,
    mode: Annotated[str, _ranks("1d, or a grid of those ranks that divides activations too: 2d, 2.5d, 3d.")] = "1d",
    depth: Annotated[int | None, _ranks("The square grids of --mode 2.5d (2).")] = None,
    pp: Annotated[int, _ranks("The pipeline stages of a replica, each with --tp ranks.")] = 1,
    dp: Annotated[int, _ranks("The replicas, which split each batch.")] = 1,
    zero: Annotated[int, _ranks("Replicas also split: 1 the optimizer, 2 the gradients too, 3 the weights too.")] = 0,
    micro_batch_size: Annotated[
        int | None, _ranks("Sequences that a replica runs at once (2, or what a grid needs).")
    ] = None,
    activation_checkpointing: Annotated[
        bool, _ranks("Compute activations again, to save memory.", "--activation-checkpointing")
    ] = False,
    sequence_parallel: Annotated[
        bool, _ranks("Split the norms and the residual stream by position.", "--sequence-parallel")
    ] = False,
    dtype: Annotated[str, _ranks("Of the model's weights: float32, or with --lora also bfloat16.")] = "float32",
    *,
    loading: Keywords,
) -> None:
    """Train a language model on a file of texts or chats."""
    recipe = Recipe(
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        warmup_steps=warmup_steps,
        max_grad_norm=max_grad_norm,
        max_length=max_length,
        seed=seed,
        lora=lora,
        lora_rank=lora_rank,
        chat_template=chat_template,
        mixed_precision=mixed_precision,
        dtype=dtype,
    )
    execution = Execution(
        tp=tp,
        mode=mode,
        depth=depth,
        pp=pp,
        dp=dp,
        zero=zero,
        micro_batch_size=micro_batch_size,
        activation_checkpointing=activation_checkpointing,
        sequence_parallel=sequence_parallel,
        save_steps=save_steps,
        **{name: loading.pop(name) for name in ("devices", "threads", "all_reduce") if name in loading},
    )
    run(Request(model, loading, data.expanduser(), Output(output.expanduser()), resume, recipe, execution))
