"""TRL, with trainers that run on a mesh: `from shardwise.trl import SFTConfig, SFTTrainer`."""

from typing import Any

import transformers
import trl

from shardwise.train.trainer import on_mesh


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(trl, name)
    if transformers.Trainer in getattr(value, "__mro__", ()):
        value = on_mesh(value)
        value.__module__ = __name__  # so that it is pickled by name
    return value
