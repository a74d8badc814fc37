"""An adapter on a transformers model."""

from collections import defaultdict
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.adapters.applying import Adaptable, Kind, changed_tensors
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.tensors import TensorSource
from shardwise.modules.tree import named_tensors, untie
from shardwise.sharding.regions import join

_KINDS: dict[type[nn.Module], Kind] = {nn.Linear: "linear", Conv1D: "transposed", nn.Embedding: "table"}


def adapt(model: Any, sources: dict[str, TensorSource], adapter: Adapter) -> dict[str, TensorSource]:
    """The new sources. Tied tensors of the model that now differ are untied."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    state = model.state_dict(keep_vars=True)

    def our_name(name: str) -> str:
        return name if name in state else rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]

    kinds = {
        join(path, "weight"): kind
        for path, module in model.named_modules()
        for base, kind in _KINDS.items()
        if isinstance(module, base)
    }
    names_by_tensor = defaultdict(list)
    for name, tensor in named_tensors(model):
        if name in sources:
            names_by_tensor[id(tensor)].append(name)
    ties = [names for names in names_by_tensor.values() if len(names) > 1]
    sources = {**sources, **changed_tensors(adapter, Adaptable(sources, kinds, ties, our_name))}
    for first, *others in ties:
        for name in others:
            if sources[name] is not sources[first]:
                untie(model, name)
    return sources
