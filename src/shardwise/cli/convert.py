"""`shardwise convert`."""

from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli.flags import Keywords, Model
from shardwise.config import Options
from shardwise.frontend.convert import convert_model
from shardwise.sharding.sizes import format_bytes


def convert(
    model: Model,
    folder: Annotated[str, typer.Argument(help="A new or empty folder, or a former save.", show_default=False)],
    config: Annotated[
        str | None, typer.Option(help="A hub name or a folder with the config and tokenizer, if MODEL has none.")
    ] = None,
    *,
    weights: Keywords,
) -> None:
    """Write a model to a folder: quantized, in another dtype, joined from another tool's files, or random."""
    convert_model(model, folder, config, Options(**weights))
    size = sum(path.stat().st_size for path in Path(folder).expanduser().iterdir())
    print(f"Wrote {format_bytes(size)} to {folder}")
