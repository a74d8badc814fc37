"""Putting a planned module on ranks of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shardwise.autoshard.handle.client import ModuleClient
from shardwise.autoshard.handle.handle import handle_for
from shardwise.autoshard.handle.session import Session
from shardwise.autoshard.modules.quiet import quiet_transformers
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.planner import Planner, warn_if_little_is_split
from shardwise.autoshard.probe.user_modules import check_for_xla, refuse_training_branches
from shardwise.autoshard.protocol.messages import ModuleJob
from shardwise.checkpoint.companions import Companions
from shardwise.checkpoint.source import ModelSource
from shardwise.distributed.rank_setup import RankSetup
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.kernel_fallback import KernelFallback
from shardwise.planning.rank_start import finish_loading


def on_ranks(
    skeleton: Skeleton,
    planner: Planner,
    available: AvailableDevices,
    start: Callable[[list[str]], Session],
    restart: Callable[[Sequence[RankSetup]], Session],
    fallback: KernelFallback,
    source: ModelSource | None,
) -> Any:
    platform = planner.options.device_platform
    if skeleton.quantized:
        platform.require("quantized")
    devices, plan = planner.fit(available)
    warn_if_little_is_split(plan)
    refuse_training_branches(skeleton.module, skeleton.in_training, lambda: planner.subject)
    example_inputs = planner.example_inputs if platform.traces_modules else None
    vet = quiet_transformers()(partial(check_for_xla, skeleton.module, example_inputs, plan))  # holds no weights

    def load(session: Session) -> Session:
        job = ModuleJob(skeleton.pickled(), plan, rounds_inputs=planner.options.dtype == "auto")
        session.load(job, lambda fetch: skeleton.sources[fetch.name].read(fetch.selection))
        return session

    parameters = planner.as_held(plan).parameters_read
    session = finish_loading(load(start(devices)), parameters, lambda setups: load(restart(setups)), fallback)
    add_files = Companions(source, with_pipeline=not skeleton.untrained).write if source else lambda folder: None
    return handle_for(ModuleClient(session, skeleton.module, skeleton.code, plan, devices, vet, add_files, handle_for))
