"""Finding each of a skeleton's tensors in a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardwise.autoshard.modules.conversions import convert_catalog
from shardwise.autoshard.modules.matrices import find_matrices
from shardwise.autoshard.modules.saved_experts import with_stacked_experts
from shardwise.checkpoint.meta_model import initialize
from shardwise.checkpoint.names import STALE_BUFFER, WRAPPER, some_of
from shardwise.errors import ShardwiseError
from shardwise.logger import warn
from shardwise.models.weight_map import is_idle_bias
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import GroupedTensor, QuantizedTensor
from shardwise.sharding.regions import owner_of
from shardwise.tensors.dtypes import READABLE, STORAGE
from shardwise.tensors.module_tree import named_tensors, repeated_layers, untie
from shardwise.tensors.seeded import RandomTensor
from shardwise.tensors.sources import ListedTensor, TensorSource, same_values
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import ListedView, Transposed


def bind(
    model: Any, catalog: dict[str, ListedTensor], may_add_head: bool, may_resize_head: bool = False
) -> dict[str, TensorSource]:
    """A source for every meta tensor that remains. Tensors that the checkpoint may lack get values."""
    catalog = {WRAPPER.sub("", name): each for name, each in with_stacked_experts(model.config, catalog).items()}
    found, unused = convert_catalog(model, catalog)
    state = model.state_dict(keep_vars=True)
    uses = find_matrices(model)
    if may_resize_head:
        found = {
            name: each for name, each in found.items() if each.shape == state[name].shape or not _is_head(model, name)
        }
    by_output = {
        name for name, use in uses.items() if use.is_transposed and isinstance(found.get(name), QuantizedTensor)
    }
    for name, source in found.items():
        _check_fit(name, source, state[name].T if name in by_output else state[name])
    _untie_what_differs(model, found)
    found |= {name: Transposed(found[name], 0, 1) for name in by_output}
    by_tensor = {id(tensor): found[name] for name, tensor in model.state_dict(keep_vars=True).items() if name in found}
    tensors = dict(named_tensors(model))
    missing = [name for name, tensor in tensors.items() if tensor.is_meta and id(tensor) not in by_tensor]
    sources = {name: by_tensor[id(tensor)] for name, tensor in tensors.items() if id(tensor) in by_tensor}
    if missing:
        _start_afresh(model, missing, (may_add_head or may_resize_head) and bool(sources))
    unused = [name for name in unused if not is_idle_bias(name, catalog)]
    if unused := _unless(unused, [STALE_BUFFER.pattern, *(model._keys_to_ignore_on_load_unexpected or ())]):
        _refuse_quantizers_tensors(model, catalog, unused)
        warn(f"{type(model).__name__} does not use {some_of(unused)} of the checkpoint.")
    return sources


def bind_random(model: Any) -> dict[str, TensorSource]:
    initialize(model, [name for name, each in named_tensors(model) if each.is_meta and each.ndim < 2])
    initialize(model, [name for name, each in model.named_buffers() if each.is_meta])
    pool = RandomTensor.make_pool(0, "float32")
    return {name: RandomTensor(name, tuple(each.shape), pool) for name, each in named_tensors(model) if each.is_meta}


def _refuse_quantizers_tensors(model: Any, catalog: dict[str, ListedTensor], unused: list[str]) -> None:
    """Such as the scales that AWQ puts on an activation, without which the weights beside them are wrong."""
    if any(isinstance(each, QuantizedTensor | QuantizedStack) for each in catalog.values()):
        layers = [layer.removeprefix(f"{model.base_model_prefix}.") for layer in repeated_layers(model)]
        if suspect := [name for name in unused if any(f".{layer}." in f".{name}" for layer in layers)]:
            raise ShardwiseError(
                f"The checkpoint is quantized and holds {some_of(suspect)}, for which {type(model).__name__} has no "
                "place. Running without that could give wrong answers. Use the original."
            )


def _check_fit(name: str, source: TensorSource, tensor: torch.Tensor) -> None:
    place = f" in {source.path}" if isinstance(source, StoredTensor) else ""
    if isinstance(source, StoredTensor) and source.dtype not in (STORAGE if tensor.requires_grad else READABLE):
        raise ShardwiseError(f"{name}{place} has the dtype {source.dtype}, which is not supported.")
    if source.shape != tensor.shape:
        raise ShardwiseError(
            f"{name}{place} has the shape {list(source.shape)}, but the config calls for {list(tensor.shape)}."
        )


def _untie_what_differs(model: Any, found: dict[str, TensorSource]) -> None:
    tied = defaultdict(list)
    for name, tensor in named_tensors(model):
        if isinstance(source := found.get(name), StoredTensor | GroupedTensor | ListedView):
            tied[id(tensor)].append((name, source))
    for (first, kept), *others in tied.values():
        for name, source in others:
            if not same_values(kept, source):
                warn(f"The config ties {name} to {first}, but they differ. Both are used.")
                untie(model, name)


def _start_afresh(model: Any, missing: list[str], may_add_head: bool) -> None:
    needed = _unless(missing, [r"\.num_batches_tracked$", *(model._keys_to_ignore_on_load_missing or ())])
    if lacking := [name for name in needed if not (may_add_head and _is_head(model, name))]:
        raise ShardwiseError(f"The checkpoint lacks {some_of(lacking)}, which {type(model).__name__} calls for.")
    if needed:
        warn(f"The checkpoint lacks {some_of(needed)} in that size. They have random values, and need training.")
    initialize(model, missing)


def _is_head(model: Any, name: str) -> bool:
    layers = tuple(f"{layer}." for layer in repeated_layers(model))
    return not name.startswith(layers) and not isinstance(model.get_submodule(owner_of(name)), nn.Embedding)


def _unless(names: Iterable[str], patterns: list[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]
