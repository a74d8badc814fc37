"""Putting a planned module on ranks of its own, or on the ranks of a mesh."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.checkpoint.source import ModelSource
from shardwise.collectives.group import share_other_generators
from shardwise.collectives.mesh import Mesh
from shardwise.engine.messages import Setup
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.modules.companions import Companions
from shardwise.modules.skeleton import Skeleton
from shardwise.nn.gradients import correct_gradients, summed
from shardwise.nn.on_mesh import guard_slices, watch_entries
from shardwise.ranks.exhaustion import out_of_memory
from shardwise.remote.caller import Caller
from shardwise.remote.handle import handle_for
from shardwise.remote.messages import ModuleJob
from shardwise.remote.session import Session
from shardwise.sharding.plan import Plan
from shardwise.startup.devices import Site
from shardwise.startup.module_layout import Planner, warn_if_little_is_split
from shardwise.startup.ranks import finish_loading


def on_ranks(
    skeleton: Skeleton,
    planner: Planner,
    site: Site,
    start: Callable[[list[str]], Session],
    restart: Callable[[Sequence[Setup]], Session],
    source: ModelSource | None,
) -> Any:
    devices, plan = planner.fit(site)
    warn_if_little_is_split(plan)

    def load(session: Session) -> Session:
        job = ModuleJob(skeleton.pickled(), plan)
        session.load(job, lambda fetch: skeleton.sources[fetch.name].read(fetch.selection))
        return session

    session = finish_loading(load(start(devices)), plan._parameters_read, lambda setups: load(restart(setups)))
    add_files = Companions(source).write if source else lambda folder: None
    return handle_for(Caller(session, skeleton.module, plan, devices, partial(replace(planner).vet, plan), add_files))


def on_mesh(skeleton: Skeleton, planner: Planner, mesh: Mesh, device: str) -> Any:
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

    def reduce(own: Tensor, *_: Any) -> Tensor:
        if model.training:  # dropout inside a region draws a different amount on each rank
            mesh._share_random_state(device)
        return summed(mesh, own)

    def share_random_state(*_: Any) -> None:
        mesh._share_random_state(device)
        if model.training:  # such as for the masks of speech models
            share_other_generators(mesh._group)

    try:
        model = skeleton.fill(plan, mesh.rank, device, reduce, lambda items: None)
    except RuntimeError as error:
        raise out_of_memory(error, mesh.rank, "program") or error from None
    if device != "cpu":
        model.register_forward_pre_hook(partial(_inputs_to, device), with_kwargs=True)
    correct_gradients(model, plan, mesh)
    model.register_forward_pre_hook(share_random_state)
    if not hasattr(model, "plan"):
        model.plan = plan
    if plan._regions:
        watch_entries(model, plan, mesh)
        guard_slices(model, mesh)
    return model


def _inputs_to(device: str, _model: Any, args: Any, kwargs: Any) -> Any:
    """So that a program which was written on CPUs runs where devices="auto" finds a GPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
