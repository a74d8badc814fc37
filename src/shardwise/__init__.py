"""Run a Hugging Face model across several devices by tensor parallelism."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import RankFailed, ShardwiseError

if TYPE_CHECKING:
    from shardwise.engine.completion import Completion
    from shardwise.engine.params import SamplingParams
    from shardwise.llm import LLM

__all__ = ["LLM", "Completion", "RankFailed", "SamplingParams", "ShardwiseError"]

# Imported on first use: ranks import this package too, and need none of these.
_HOMES = {"LLM": "llm", "Completion": "engine.completion", "SamplingParams": "engine.params"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
