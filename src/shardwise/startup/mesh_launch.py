"""Putting a planned module on the ranks of a mesh."""

import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.checkpoint.source import ModelSource
from shardwise.collectives.group import gather
from shardwise.collectives.mesh import Mesh
from shardwise.collectives.together import copy_from_first, on_first_rank
from shardwise.errors import InvalidArgument
from shardwise.modules.companions import Companions
from shardwise.modules.skeleton import InCaller, Skeleton
from shardwise.modules.tree import copy_structure, is_transformers
from shardwise.nn.gradients import correct_gradient
from shardwise.nn.on_mesh import guard_slices, refuse_copying, watch_columns, watch_entries
from shardwise.nn.placed import ATTRIBUTE, Placed
from shardwise.ranks.exhaustion import out_of_memory
from shardwise.startup.module_layout import Planner, warn_if_little_is_split


def on_mesh(skeleton: Skeleton, planner: Planner, mesh: Mesh, device: str, source: ModelSource | None) -> Any:
    if skeleton.int8:
        raise InvalidArgument(
            "The checkpoint is int8, which has no gradients, so it cannot go with mesh. Use the original."
        )
    plan = on_first_rank(mesh, lambda: planner.plan(mesh.tp))
    placed = Placed(mesh, device, dict(plan._splits), plan, untrained=skeleton.untrained)
    if mesh.rank == 0:
        warn_if_little_is_split(plan)
        placed.outline = copy_structure(skeleton.module) if is_transformers(skeleton.module) else None
        placed.add_files = Companions(source).write if source else None
    if source is None and mesh.tp * mesh.dp > 1:
        _take_the_first_ranks_values(skeleton, mesh)
    try:
        model = skeleton.fill(plan, mesh.tp_rank, device, placed.reduce, lambda items: None, placed.defer)
    except RuntimeError as error:
        raise out_of_memory(error, mesh.rank, "program") or error from None
    if device != "cpu":
        model.register_forward_pre_hook(partial(_inputs_to, device), with_kwargs=True)
    for name, parameter in model.named_parameters():
        correct_gradient(parameter, placed.splits.get(name), mesh)
    vars(model)[ATTRIBUTE] = placed
    if not hasattr(model, "plan"):
        model.plan = plan
    if mesh.tp * mesh.dp > 1:
        watch_entries(model, placed)
        watch_columns(model, placed)
        refuse_copying(model)
    if plan._regions:
        guard_slices(model, mesh)
    return model


def _take_the_first_ranks_values(skeleton: Skeleton, mesh: Mesh) -> None:
    """Each rank built its own module, perhaps from another seed."""
    held: dict[str, Any] = {name: each.tensor for name, each in skeleton.sources.items() if isinstance(each, InCaller)}
    held |= dict(skeleton.module.named_buffers())
    sums = gather(mesh._world, {name: (each.shape, _checksum(each)) for name, each in held.items()})
    shapes = [{name: shape for name, (shape, _) in each.items()} for each in sums]
    if other := next((rank for rank, each in enumerate(shapes) if each != shapes[0]), None):
        raise InvalidArgument(f"The module of rank {other} has other tensors than rank 0's. Build the same on each.")
    for name, tensor in held.items():
        if len({each[name] for each in sums}) > 1:
            values = copy_from_first(mesh, tensor)
            if name in skeleton.sources:
                skeleton.sources[name] = InCaller(tuple(values.shape), values)
            else:
                tensor.copy_(values)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _inputs_to(device: str, _model: Any, args: Any, kwargs: Any) -> Any:
    """So that a program which was written on CPUs runs where devices="auto" finds a GPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
