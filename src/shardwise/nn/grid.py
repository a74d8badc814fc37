"""The 2D, 2.5D and 3D modes: which block of each matrix a rank keeps, and how the residual stream is divided.

A grid runs the plan of its `heads` side. Its other sides divide the rows of activations, and matrices' other axis.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwise.distributed.rank_mesh import RankMesh
from shardwise.global_tensor.parameters import local_values, parameter_shard
from shardwise.nn.randomness import RngTracker
from shardwise.nn.sharded import ShardedTensor
from shardwise.nn.sharded.placements import Shards, shard_axis, shard_rows
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import join, owner_of, paths_above

_MATRIX_STYLES = ("column", "row", "embedding", "gathered")


def find_blocks(model: nn.Module, plan: ModulePlan, mesh: RankMesh) -> dict[str, Shards]:
    """The shards of each matrix beyond the plan's. One that the plan leaves whole is divided on both axes."""
    blocks: dict[str, Shards] = {}
    for name, weight in plan.weights.items() if mesh.is_grid else ():
        shape, split = weight.shape, plan.splits.get(name)
        if weight.tied_to or len(shape) < 2:
            shards = blocks.get(weight.tied_to or "", ())
        elif split.style in _MATRIX_STYLES if split else _is_layers_weight(model, name):
            first = split.axis if split else 0
            other = max((axis for axis in range(len(shape) > 2, len(shape)) if axis != first), key=shape.__getitem__)
            shards = shard_axis(other, shape[other], [mesh.input_group, mesh.weight_group])
            shards += () if split else shard_axis(first, shape[first], [mesh.head_group])
            # What a product never gathers is its share of the work. Only a stored shard marks a tensor as a weight.
            shards = tuple(replace(shard, is_stored=shard.group is not mesh.input_group) for shard in shards)
        else:
            continue
        if any(shard.is_stored for shard in shards):
            blocks[name] = shards
    return blocks


def present_blocks(
    model: nn.Module, blocks: Mapping[str, Shards], rng: RngTracker, is_running: Callable[[], bool]
) -> None:
    """While the model runs, a block that its code reads looks like the matrix of the plan."""

    def presenting(path: str) -> type[dict[str, Any]]:
        class Presenting(dict[str, Any]):
            def __getitem__(self, name: str) -> Any:
                block, shards = super().__getitem__(name), blocks.get(join(path, name))
                if not shards or not is_running() or local_values(block) is not block:  # FSDP has not gathered it
                    return block
                split = parameter_shard(block)
                if split and not split.shows_shard():
                    return block
                return ShardedTensor.from_local(block.view_as(block), shards, rng)

        return Presenting

    for path in set(map(owner_of, blocks)):
        module = model.get_submodule(path)
        module._parameters = presenting(path)(module._parameters)


def list_presented(model: nn.Module, blocks: Mapping[str, Shards], is_in_forward: Callable[[], bool]) -> None:
    """So that a forward may reach them through `parameters()` too. Other methods may be making an optimizer."""

    def listed(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        tables = [each._parameters for each in module.modules()] if is_in_forward() else []
        places = {id(block): (table, name) for table in tables for name, block in table.items()}
        for name, each in type(module).named_parameters(module, *args, **kwargs):
            table, own_name = places.get(id(each), ({name: each}, name))
            yield name, table[own_name]  # type: ignore[misc]

    for path in {path for name in blocks for path in ("", *paths_above(name))}:
        module = model.get_submodule(path)
        vars(module)["named_parameters"] = partial(listed, module)


def residual_shards(shape: Sequence[int], mesh: RankMesh) -> Shards:
    """In 3D a column gathers rows, and its row sums into them. On a flat grid, both do that with channels."""
    if len(shape) < 2:
        return ()
    if mesh.input_group.size > 1:
        rows = shard_rows(shape, mesh.row_group, mesh.head_group)
        return rows + shard_axis(len(shape) - 1, shape[-1], [mesh.input_group])
    return shard_rows(shape, mesh.row_group) + shard_axis(len(shape) - 1, shape[-1], [mesh.head_group])


def _is_layers_weight(model: nn.Module, name: str) -> bool:
    """Other parameters may be read by methods that are no part of a call."""
    layer: Any = model.get_submodule(owner_of(name))
    is_known = isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) or type(layer).__name__ == "Conv1D"
    is_table = isinstance(layer, nn.Embedding) and layer.max_norm is None and not layer.sparse
    return (is_known or is_table) and name.rpartition(".")[2] == "weight" and "weight" in layer._parameters
