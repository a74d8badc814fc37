"""Putting a planned module on the ranks of a mesh."""

import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise import system
from shardwise.autoshard.modules.skeleton import InCaller, Skeleton
from shardwise.autoshard.modules.stage import Stages, withhold
from shardwise.autoshard.planner import Planner, warn_if_little_is_split
from shardwise.autoshard.worker.mesh.pipeline_stage import StageRunner
from shardwise.autoshard.worker.verifier import guarding
from shardwise.backends.module_kernels import open_training_kernels
from shardwise.checkpoint.companions import Companions
from shardwise.checkpoint.source import ModelSource
from shardwise.distributed.lockstep import copy_from_first, on_first_rank
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.distributed.worker.out_of_memory import out_of_memory
from shardwise.errors import InvalidArgument
from shardwise.global_tensor.patches import watch_functions
from shardwise.global_tensor.torch_ops import bytes_of
from shardwise.nn.adapters.detection import watch_peft
from shardwise.nn.chunked_loss import chunk_losses
from shardwise.nn.grid import find_blocks, list_presented, present_blocks
from shardwise.nn.mesh_hooks import divide_experts, guard_slices, refuse_copying, watch_columns, watch_entries
from shardwise.nn.mesh_state import ATTRIBUTE, MeshState
from shardwise.nn.sharded.placements import span_of
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.plan import Plan
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import owner_of
from shardwise.tensors.module_tree import copy_structure, is_transformers

_SUMMED = ("row", "embedding")
LARGE_QUANTIZED_BYTES = 1 << 29  # with fewer, clearing new pages would take much of a step


def on_mesh(skeleton: Skeleton, planner: Planner, mesh: RankMesh, device: str, source: ModelSource | None) -> Any:
    if skeleton.quantized and mesh.is_grid:
        raise InvalidArgument(f'Quantized weights cannot be sharded in mode="{mesh.mode}". Use mode="1d".')
    plan, stages = _plan_on_first_rank(planner, mesh)
    elsewhere = {name for name, holders in stages.holders.items() if mesh.pp_rank not in holders}
    splits = {name: each for name, each in plan.splits.items() if name not in elsewhere}
    blocks = {name: each for name, each in find_blocks(skeleton.module, plan, mesh).items() if name not in elsewhere}
    state = MeshState(mesh, device, splits, plan, blocks, dict(stages.holders), untrained=skeleton.untrained)
    if mesh.rank == 0:
        warn_if_little_is_split(plan)
        state.outline = copy_structure(skeleton.module) if is_transformers(skeleton.module) else None
        state.add_files = Companions(source, with_pipeline=not skeleton.untrained).write if source else None
    if source is None and mesh.world.size > 1:
        _take_the_first_ranks_values(skeleton, mesh)
    own_part = partial(_own_part, state, {name for name, _ in skeleton.module.named_parameters()})
    kernels = None
    if skeleton.quantized:
        kernels = open_training_kernels(device, mesh.context.cpu_group, torch.get_num_threads())
    try:
        with guarding(skeleton.module, plan):
            rank = mesh.head_group.index
            model = skeleton.fill(
                plan, rank, device, state.reduce, lambda _: None, state.defer, own_part, kernels, trains=True
            )
    except RuntimeError as error:
        raise out_of_memory(error, mesh.rank, "program") or error from None
    chunk_losses(model, state)
    if kernels and device == "cpu" and kernels.backend.weight_bytes > LARGE_QUANTIZED_BYTES:
        system.return_freed_memory()
    if mesh.pp > 1:
        withhold(model, elsewhere)
        state.stage = StageRunner(model, state, stages.layers)
    _attach(model, state, plan)
    return model


def _plan_on_first_rank(planner: Planner, mesh: RankMesh) -> tuple[ModulePlan, Stages]:
    ranks = mesh.head_group.size
    if planner.given and mesh.is_grid and planner.given.tp != ranks:
        raise InvalidArgument(
            f"The plan is for {planner.given.tp} ranks, but a grid runs that of one side. Give one for {ranks}."
        )
    plan = on_first_rank(lambda: planner.plan(ranks))
    return plan, on_first_rank(lambda: planner.stages(mesh.pp)) if mesh.pp > 1 else Stages([], {})


def _attach(model: Any, state: MeshState, plan: ModulePlan) -> None:
    """The hooks and guards that let the user's program call, train and save its shard."""
    mesh, state.model = state.mesh, model
    if state.device != "cpu":
        model.register_forward_pre_hook(partial(_inputs_to, state.device), with_kwargs=True)
    for name, parameter in model.named_parameters():
        state.correct_gradient(name, parameter)
    state.make_all_global(model)
    watch_functions()
    watch_peft()
    divide_experts(model)
    present_blocks(model, state.blocks, state.rng, lambda: state.is_running)
    list_presented(model, state.blocks, lambda: state.open_forwards > 0)
    if mesh.is_grid and not plan.has_full_width:
        state.divided_sums = {owner_of(name) for name, each in plan.splits.items() if each.style in _SUMMED}
    vars(model)[ATTRIBUTE] = state
    if not hasattr(model, "plan"):
        model.plan = Plan(plan)
    if mesh.world.size > 1:
        watch_columns(model, state)
        watch_entries(model, state)
        refuse_copying(model)
    if plan.regions or state.blocks or state.stage:
        guard_slices(model, state)


def _own_part(
    state: MeshState, parameters: set[str], name: str, selection: tuple[Ranges, ...]
) -> tuple[Ranges, ...] | None:
    if state.mesh.pp_rank not in state.stages_of(name) and name in parameters:
        return None
    shards = state.blocks.get(name, ())
    return tuple(
        (span_of(axis, len(ranges[0]), shards),) if any(shard.axis == axis for shard in shards) else ranges
        for axis, ranges in enumerate(selection)
    )


def _take_the_first_ranks_values(skeleton: Skeleton, mesh: RankMesh) -> None:
    """Each rank built its own module, perhaps from another seed."""
    held: dict[str, Any] = {name: each.tensor for name, each in skeleton.sources.items() if isinstance(each, InCaller)}
    held |= dict(skeleton.module.named_buffers())
    sums = mesh.world.gather_objects({name: (each.shape, zlib.crc32(bytes_of(each))) for name, each in held.items()})
    shapes = [{name: shape for name, (shape, _) in each.items()} for each in sums]
    if other := next((rank for rank, each in enumerate(shapes) if each != shapes[0]), None):
        raise InvalidArgument(f"The module of rank {other} has other tensors than rank 0's. Build the same on each.")
    for name, tensor in held.items():
        if len({each[name] for each in sums}) > 1:
            values = copy_from_first(tensor)
            if name in skeleton.sources:
                skeleton.sources[name] = InCaller(tuple(values.shape), values)
            else:
                tensor.copy_(values)


def _inputs_to(device: str, _model: Any, args: Any, kwargs: Any) -> Any:
    """So that a program which was written on CPUs runs where devices="auto" finds a GPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
