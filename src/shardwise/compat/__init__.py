"""The interfaces of DeepSpeed inference and transformers-neuronx."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise.compat import deepspeed, neuronx

__all__ = ["deepspeed", "neuronx"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shardwise.compat' has no attribute {name!r}")
    return import_module(f"shardwise.compat.{name}")
