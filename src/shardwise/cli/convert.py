"""`shardwise convert`."""

from pathlib import Path
from typing import Annotated

from shardwise.cli.flags import Keywords, Model, argument, flag
from shardwise.config import Options
from shardwise.frontend.convert import convert_model
from shardwise.sharding.sizes import format_bytes


def convert(
    model: Model,
    folder: Annotated[str, argument("FOLDER", "Where to write: a new or empty folder, or an earlier save.")],
    config: Annotated[
        str | None, flag("NAME", "A Hub name or a folder with the config and tokenizer, if MODEL has none.")
    ] = None,
    *,
    weights: Keywords,
) -> None:
    """Save a copy of a model: quantized, in another dtype, or with an adapter merged.

    It also joins the sharded checkpoints of DeepSpeed and transformers-neuronx, and writes random weights.

    Example: shardwise convert HuggingFaceTB/SmolLM2-135M-Instruct smol-int4 --quantize int4
    """
    convert_model(model, folder, config, Options(**weights))
    size = sum(path.stat().st_size for path in Path(folder).expanduser().iterdir())
    print(f"Wrote {format_bytes(size)} to {folder}")
