"""Giving parameters and inputs the gradients of one process."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.distributed.axis_group import AxisGroup
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.global_tensor import as_local, batch_shard_in, full_tensor
from shardwise.global_tensor.collectives import Step, average_gradient, with_backward
from shardwise.global_tensor.dispatch import OF_MODEL
from shardwise.global_tensor.patches import TRUE_GRADIENT
from shardwise.global_tensor.slicing import count_holders, take, widen
from shardwise.sharding.regions import Split, extent


@as_local()
@torch.no_grad()
def average_gradients(parameters: Mapping[str, Tensor], names: set[str], replicas: AxisGroup) -> None:
    """Those that any replica names. Averaging one again does not change it."""
    for name in sorted(set[str]().union(*replicas.gather_objects(names))):
        if (gradient := parameters[name].grad) is None:
            gradient = parameters[name].grad = torch.zeros_like(parameters[name])
        torch.div(replicas.all_reduce_in_place(gradient.contiguous()), replicas.size, out=gradient)


@as_local()
def hook_gradient(parameter: Tensor, change: Step) -> None:
    """Also of a frozen one, which may be unfrozen later."""
    if parameter.is_floating_point() or parameter.is_complex():
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_hook(lambda gradient: None if gradient is None else change(gradient))
        parameter.requires_grad_(is_trained)


@as_local()
def has_users_hooks(parameter: Tensor) -> bool:
    return len(parameter._backward_hooks or ()) > int(vars(parameter).get(OF_MODEL, 0))


def correction(split: Split | None, mesh: RankMesh, sharded_by: Collection[AxisGroup]) -> Step:
    """Gives a parameter of a module that was wired with `reduce_scatter` the gradient of one process.

    Every rank computes the whole loss, so together they differentiate `tp` times the loss. Each true
    gradient is therefore the sum over the ranks that hold the value, divided by `tp`. That holds
    wherever a region begins, and for any weight that several ranks share. `sharded_by` has the sides of a
    grid that divide it further.
    """
    heads = mesh.head_group
    if split is None and not sharded_by:
        return lambda gradient: mesh.tp_group.all_reduce(gradient).div_(mesh.tp)
    if split and split.style == "once" and heads.index:
        return torch.zeros_like
    sides = [mesh.input_group, mesh.weight_group, mesh.depth_group, *([] if split else [heads])]
    holders = [group for group in sides if group.size > 1 and group not in sharded_by]
    size = extent(split.ranges) if split else 0
    shared = split if split and size and count_holders(split.ranges, size).max() > 1 else None

    def correct(gradient: Tensor) -> Tensor:
        for group in holders:
            gradient = group.all_reduce(gradient)
        if shared:
            own, axis = shared.ranges[heads.index], shared.axis
            gradient = take(heads.all_reduce_in_place(widen(gradient, axis, own, size)), axis, own).contiguous()
        may_be_anothers = split and split.style in ("sliced", "once")  # as a sum's gradient is each term's
        return gradient / mesh.tp if may_be_anothers or not gradient.is_contiguous() else gradient.div_(mesh.tp)

    return correct


def averaged_inputs(mesh: RankMesh, inputs: Any, is_divided: bool) -> Any:
    """The same correction, for what the user passes to the module. `is_divided` if the replicas divide a batch."""

    def enter(x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x
        x = x if batch_shard_in(x) else full_tensor(x)
        x = average_gradient(mesh.dp_group, x) if is_divided and not batch_shard_in(x) else x
        return with_backward(x, backward=lambda gradient: mesh.tp_group.all_reduce(gradient) / mesh.tp)

    return tree_map_only(Tensor, enter, inputs) if torch.is_grad_enabled() else inputs


@as_local()
def correct_hidden_states(output: Any, mesh: RankMesh) -> None:
    """Each rank gets only its share of their gradient, which the user may ask for. Averaging it changes no other."""

    def average(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else with_backward(gradient, mean, mean)

    def mean(gradient: Tensor) -> Tensor:
        return mesh.tp_group.all_reduce(gradient) / mesh.tp

    fields = output.items() if isinstance(output, Mapping) and mesh.tp > 1 and not mesh.is_grid else ()
    for name, value in fields:
        is_inner = "hidden_state" in str(name) and name != "last_hidden_state"
        for each in tree_leaves(value) if is_inner else ():
            if isinstance(each, Tensor) and each.grad_fn:
                each.register_hook(average)
                vars(each)[TRUE_GRADIENT] = mean
