"""Saving a transformers model for `from_pretrained`."""

import os
from typing import Any

from transformers import PreTrainedModel

from shardwise.checkpoint.atomic_folder import replacing
from shardwise.checkpoint.manifest import write_manifest
from shardwise.errors import InvalidArgument


def save_pretrained_split(model: Any, save_directory: str | os.PathLike[str]) -> None:
    """Writes an ordinary checkpoint, since ranks read only their shards of any. It replaces only a former save."""
    if not isinstance(model, PreTrainedModel):
        raise InvalidArgument(f"save_pretrained_split takes a transformers model, not a {type(model).__name__}.")
    with replacing(save_directory) as folder:
        model.save_pretrained(folder)
        write_manifest(folder)
