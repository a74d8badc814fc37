"""Whether a model in memory is no more than its config and its weights, so that it can be built again from those."""

from collections.abc import Iterator, Set
from typing import Any

import torch
import transformers
from torch import nn

from shardwise.autoshard.modules.patches import patched_builders
from shardwise.autoshard.modules.skeleton import is_capturing_hook
from shardwise.checkpoint.meta_model import build_skeleton
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError
from shardwise.models.families.registry import FAMILIES, describe
from shardwise.sharding.regions import join

# Scripts often change these, and no result depends on them.
_IDLE = ("gradient_checkpointing", "name_or_path", "padding_idx", "training", "vocab_size")


def is_of_optimized_family(model: Any) -> bool:
    config: Any = getattr(model, "config", None)
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return getattr(config, "model_type", None) in FAMILIES and classes.get(type(config), None) is type(model)


def obstacle_to_decoder(model: Any, layer_features: Set[str] | None = None) -> str | None:
    try:
        needs = describe(model.config).needs
    except ShardwiseError as error:
        return str(error)
    if layer_features is not None and (lacking := needs - layer_features):
        return f"The backend of these devices lacks {' and '.join(sorted(lacking))}."
    return obstacle_to_rebuilding(model)


def obstacle_to_rebuilding(model: Any) -> str | None:
    """A sentence."""
    name, config = type(model).__name__, getattr(model, "config", None)
    if not isinstance(model, transformers.PreTrainedModel) or type(config).__module__.split(".")[0] != "transformers":
        return f"{name} is not one of transformers' own kinds of model."
    if patched := next(patched_builders(model), None):
        return f"transformers' {patched} has been replaced."
    try:
        rebuilt = build_skeleton(ModelSource(name), config, type(model), "float32")
    except ShardwiseError as error:
        return str(error)
    changed = next(_changes(model, rebuilt), None)
    return changed and f"Its {changed} is not as its config would build it."


def _changes(model: nn.Module, rebuilt: nn.Module) -> Iterator[str]:
    own, fresh = (dict(each.named_modules(remove_duplicate=False)) for each in (model, rebuilt))
    for path in own | fresh:
        if type(own.get(path)) is not type(fresh.get(path)):
            yield path
        else:
            yield from (join(path, name) for name in _changed_members(own[path], fresh[path]))


def _changed_members(own: Any, fresh: Any) -> Iterator[str]:
    if _count_hooks(own) != _count_hooks(fresh):
        yield "forward, which has a hook,"
    for name in vars(own).keys() - vars(fresh).keys():
        if callable(getattr(type(own), name, None)):  # a patched method
            yield name
    for name, value in vars(fresh).items():
        is_setting = isinstance(value, int | float | str | None) and name[0] != "_" and name not in _IDLE
        if is_setting and not _is_same(getattr(own, name, None), value):
            yield name
    for name in own._parameters | fresh._parameters:
        if len({getattr(each._parameters.get(name), "shape", None) for each in (own, fresh)}) > 1:
            yield name
    for name, built in fresh.named_buffers(recurse=False):  # those that no checkpoint holds are not on meta
        held = getattr(own, name)
        if not built.is_meta and not held.is_meta and not torch.equal(held.cpu(), built.to(held.dtype)):
            yield name


def _is_same(held: object, built: object) -> bool:
    return isinstance(held, int | float | str | None) and held == built


def _count_hooks(module: nn.Module) -> int:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return sum(not is_capturing_hook(hook) for hook in hooks)
