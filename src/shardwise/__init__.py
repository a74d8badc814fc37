"""Run a Hugging Face model across several devices by tensor parallelism."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import RankFailed, ShardwiseError

if TYPE_CHECKING:
    from shardwise import compat, debug, nn, train
    from shardwise.autoshard.api import load, parallelize, plan
    from shardwise.distributed.mesh import Mesh
    from shardwise.frontend.llm import LLM
    from shardwise.frontend.outputs import Completion
    from shardwise.frontend.pooling.outputs import Classification, Embedding, Score
    from shardwise.frontend.sampling_params import SamplingParams
    from shardwise.sharding.plan import Plan
    from shardwise.spmd.launcher import launch

__all__ = [
    "LLM",
    "Classification",
    "Completion",
    "Embedding",
    "Mesh",
    "Plan",
    "RankFailed",
    "SamplingParams",
    "Score",
    "ShardwiseError",
    "compat",
    "debug",
    "launch",
    "load",
    "nn",
    "parallelize",
    "plan",
    "train",
]

_IMPORTED_NS = time.time_ns()  # a source file that has changed since may differ from the code that runs

# Imported on first use: ranks import this package too, and need none of these.
_HOMES = {
    "LLM": "frontend.llm",
    "Completion": "frontend.outputs",
    "SamplingParams": "frontend.sampling_params",
    "Mesh": "distributed.mesh",
    "Plan": "sharding.plan",
    "launch": "spmd.launcher",
    **dict.fromkeys(["Classification", "Embedding", "Score"], "frontend.pooling.outputs"),
    **dict.fromkeys(["load", "parallelize", "plan"], "autoshard.api"),
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "debug", "nn", "train"):
        return import_module(f"shardwise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    from shardwise.system import no_garbage_collection

    with no_garbage_collection():
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
