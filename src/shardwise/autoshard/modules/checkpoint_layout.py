"""A transformers model's tensors under the names and in the layout of its checkpoints, without reading them."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from shardwise.autoshard.modules.conversions import LACKING_STEP, Lazy, sort_catalog
from shardwise.checkpoint.names import refuse_added_biases
from shardwise.errors import ShardwiseError, explained
from shardwise.global_tensor.slicing import select
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array, dtype_name
from shardwise.tensors.sources import ComputedTensor, TensorSource, whole
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.torch_arrays import read_tensor, to_array

ADDED_BIASES = "_biases_of_adapter"  # an attribute of a model, with their names


def as_checkpoint(
    model: Any, state: Mapping[str, TensorSource], dtypes: Mapping[str, str]
) -> tuple[dict[str, TensorSource], dict[str, str]]:
    """Tensors and their dtypes. Each is found by converting its name as loading will, so that none goes astray."""
    refuse_added_biases(vars(model).get(ADDED_BIASES, []))
    model = copy.copy(model)
    model._weight_conversions = None  # the usual ones, not those of the files that it came from
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    names = [name for name in state if ties.get(name, name) == name or state.get(ties[name]) is not state[name]]
    skeleton = model.state_dict()

    @lru_cache(maxsize=1)
    def reverted_whole(group: tuple[str, ...]) -> Any:
        tensors = {name: read_tensor(state[name], whole(state[name].shape), skeleton[name].dtype) for name in group}
        return revert_weight_conversion(model, tensors)

    def read_reverted(group: tuple[str, ...], key: str, selection: Sequence[Ranges]) -> Array:
        """For a conversion that cannot be followed lazily. Only one's tensors are in memory at a time."""
        return to_array(select(reverted_whole(group)[key], selection))

    with explained(f"transformers cannot give the tensors of {type(model).__name__} a checkpoint's layout"):
        layout = revert_weight_conversion(
            model, {name: skeleton[name].to("meta") for name in names if name in skeleton}
        )
        plain, conversions, _ = sort_catalog(model, {key: _stand_in(key, each) for key, each in layout.items()})
        tensors = {str(each.path): state[name] for name, each in plain.items()}
        types = {str(each.path): dtypes[name] for name, each in plain.items()}
        covered = set(plain)
        for conversion in conversions.values():
            group = tuple(conversion.sources())
            covered.update(group)
            if any(isinstance(state[name], QuantizedTensor | QuantizedStack) for name in group):  # or blocks are cut
                tensors |= {name: state[name] for name in group}
                types |= {name: dtypes[name] for name in group}
                continue
            try:
                given: dict[str, Any] = {name: Lazy(state[name]) for name in group}
                lazy: dict[str, Any] = revert_weight_conversion(model, given)
                tensors |= {key: lazy[key].source for key, *_ in conversion.inputs}
            except LACKING_STEP:
                for key, _, stored in conversion.inputs:
                    tensors[key] = ComputedTensor(stored.shape, partial(read_reverted, group, key))
            types |= {key: stored.dtype for key, _, stored in conversion.inputs}
    for name in sorted((skeleton.keys() & names) - covered):
        raise ShardwiseError(f"transformers would not find {name} again in a saved {type(model).__name__}.")
    return tensors, types


def _stand_in(key: str, tensor: Tensor) -> StoredTensor:
    """Its path is its key."""
    return StoredTensor(Path(key), 0, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())
