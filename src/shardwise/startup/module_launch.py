"""Putting a planned module on ranks of its own, or on the ranks of a mesh."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Tensor

from shardwise.checkpoint.source import ModelSource
from shardwise.collectives.group import share_other_generators
from shardwise.collectives.mesh import Mesh
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.modules.companions import Companions
from shardwise.modules.skeleton import Skeleton
from shardwise.nn.gradients import correct_gradients, summed
from shardwise.nn.on_mesh import guard_slices, watch_entries
from shardwise.remote.caller import Caller
from shardwise.remote.handle import handle_for
from shardwise.remote.messages import ModuleJob
from shardwise.remote.session import Session
from shardwise.sharding.plan import Plan
from shardwise.startup.devices import FreeMemory
from shardwise.startup.module_layout import Planner, warn_if_little_is_split
from shardwise.startup.options import Options
from shardwise.startup.ranks import show_loading


def on_ranks(
    skeleton: Skeleton,
    planner: Planner,
    choices: list[list[str]],
    free: FreeMemory,
    start: Callable[[list[str]], Session],
    source: ModelSource | None,
) -> Any:
    devices, plan = planner.fit(choices, free)
    warn_if_little_is_split(plan)
    session = start(devices)
    session.load(ModuleJob(skeleton.pickled(), plan), lambda fetch: skeleton.sources[fetch.name].read(fetch.selection))
    show_loading(session, plan._parameters_read)
    add_files = Companions(source).write if source else lambda folder: None
    return handle_for(Caller(session, skeleton.module, plan, devices, partial(replace(planner).vet, plan), add_files))


def on_mesh(skeleton: Skeleton, planner: Planner, mesh: Mesh) -> Any:
    if skeleton.int8:
        raise InvalidArgument(
            "The checkpoint is int8, which has no gradients, so it cannot go with mesh. Use the original."
        )
    plan: Plan | ShardwiseError | None = None
    if mesh.rank == 0:
        try:
            plan = planner.plan(mesh.tp)
        except ShardwiseError as error:
            plan = error
    plan = mesh._from_first(plan)
    if not isinstance(plan, Plan):
        raise cast(ShardwiseError, plan)  # on every rank
    if mesh.rank == 0:
        warn_if_little_is_split(plan)
    device = _own_device(planner.options, mesh)

    def reduce(own: Tensor, *_: Any) -> Tensor:
        if model.training:  # dropout inside a region draws a different amount on each rank
            mesh._share_random_state(device)
        return summed(mesh, own)

    def share_random_state(*_: Any) -> None:
        mesh._share_random_state(device)
        if model.training:  # such as for the masks of speech models
            share_other_generators(mesh._group)

    model = skeleton.fill(plan, mesh.rank, device, reduce, lambda items: None)
    correct_gradients(model, plan, mesh)
    model.register_forward_pre_hook(share_random_state)
    if not hasattr(model, "plan"):
        model.plan = plan
    if plan._regions:
        watch_entries(model, plan, mesh)
        guard_slices(model, mesh)
    return model


def _own_device(options: Options, mesh: Mesh) -> str:
    if isinstance(options.devices, list):
        return str(options.devices[mesh.rank])
    if options.devices in ("cuda", "xpu"):
        return f"{options.devices}:{os.environ.get('LOCAL_RANK', mesh.rank)}"
    return "cpu" if options.devices == "auto" else str(options.devices)
