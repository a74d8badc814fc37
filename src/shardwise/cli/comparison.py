"""Comparing hidden states and logits with those of transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from shardwise.checkpoint.dtypes import Array
from shardwise.errors import explained
from shardwise.startup.blueprint import Blueprint

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Stage:
    """Differences are the largest for any token, as a share of that token's largest value (or of 1)."""

    name: str
    difference: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.allowed


def compare(blueprint: Blueprint, dtype: str, ids: list[int], arrays: list[Array]) -> list[Stage]:
    names = ["embeddings", *(layer.name for layer in blueprint.description.layers), "logits"]
    ours, theirs = list(map(torch.from_numpy, arrays)), _run_transformers(blueprint, dtype, ids)
    stages = [Stage(name, _difference(a, b), _TOLERANCE) for name, a, b in zip(names, ours, theirs, strict=True)]
    if all(stage.agrees for stage in stages):
        return stages
    # Rounding alone can cause more than that. Then we may be three times as far from a more exact run as they are.
    exact = _run_transformers(blueprint, "float64" if dtype == "float32" else "float32", ids)
    return [
        Stage(name, _difference(a, truth), max(_TOLERANCE, 3 * _difference(b, truth)))
        for name, a, b, truth in zip(names, ours, theirs, exact, strict=True)
    ]


def _difference(values: torch.Tensor, truth: torch.Tensor) -> float:
    return float(((values - truth).abs().amax(-1) / truth.abs().amax(-1).clamp(min=1)).max())


def _run_transformers(blueprint: Blueprint, dtype: str, ids: list[int]) -> list[torch.Tensor]:
    source = blueprint.source
    # Unless there are overrides, transformers reads the config itself, so that our reading is checked too.
    config = blueprint.config if blueprint.options.config_overrides else None
    with explained(f"transformers cannot load {source.name} in {dtype}"):
        model = AutoModelForCausalLM.from_pretrained(
            source.name,
            config=config,
            dtype=getattr(torch, dtype),
            experts_implementation="eager",
            **source.hub_options,
        )
    layers = [model.get_submodule(layer.name) for layer in blueprint.description.layers]
    states = []

    def keep(values: Any) -> None:
        states.append((values[0] if isinstance(values, tuple) else values).reshape(len(ids), -1).double())

    layers[0].register_forward_pre_hook(lambda _, args, kwargs: keep(args or kwargs["hidden_states"]), with_kwargs=True)
    for layer in layers:
        layer.register_forward_hook(lambda _module, _inputs, output: keep(output))
    with explained(f"transformers cannot run {source.name} in {dtype}"), torch.inference_mode():
        keep(model(torch.tensor([ids]), use_cache=False).logits)
    return states
