"""Looking inside a sharded model."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from shardwise.autoshard.handle.handle import Handle, client_of, path_of
from shardwise.errors import InvalidArgument
from shardwise.frontend.llm import LLM, engine_of
from shardwise.tensors.module_tree import repeated_layers

__all__ = ["capture"]


def capture(
    model: Any, /, *args: Any, names: str | Sequence[str] | None = None, **kwargs: Any
) -> dict[str, torch.Tensor]:
    """Runs a sharded model once, and returns what its layers put out, to compare with an unsharded run.

    Args:
        model: An `LLM`, or a handle from `load` or `parallelize`.
        *args: One prompt for an `LLM`, or a handle's usual inputs.
        names: The modules to capture, as `named_modules()` names them. `*` stands for one part of a name, as in
            `"model.layers.*.mlp"`. By default, each of the repeated layers. An `LLM` offers only its layers,
            "embeddings" and "logits".
        **kwargs: A handle's keyword inputs.

    Returns:
        Each module's output by its name, gathered whole from the ranks.
    """
    if isinstance(model, LLM):
        if len(args) != 1 or kwargs:
            raise InvalidArgument("With an LLM, capture takes one prompt and no other inputs.")
        offered = [*engine_of(model).info.states, "logits"]
        chosen = offered if names is None else _matching(names, offered, f"An LLM has {', '.join(offered)}.")
        states = zip(offered, engine_of(model).forward(args[0], "states"), strict=True)
        return {name: torch.from_numpy(state) for name, state in states if name in chosen and state.size}
    if not isinstance(model, Handle):
        raise InvalidArgument(
            f"capture takes an LLM, or a handle from load or parallelize, not {type(model).__name__}."
        )
    skeleton = client_of(model).skeleton
    offered = [name for name, _ in skeleton.named_modules() if name] or [""]
    chosen = list(repeated_layers(skeleton)) or [name for name, _ in skeleton.named_children()]
    if names is not None:
        chosen = _matching(names, offered, f"Names are those of named_modules(), such as {offered[len(offered) // 2]}.")
    captured: dict[str, torch.Tensor] = client_of(model).call(path_of(model), "__call__", args, kwargs, chosen)
    return captured


def _matching(patterns: str | Iterable[str], offered: list[str], advice: str) -> list[str]:
    chosen = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [name for name in offered if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)]
        if not found:
            raise InvalidArgument(f"The model has nothing named {pattern!r} to capture. {advice}")
        chosen += found
    return chosen
