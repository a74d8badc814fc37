"""Sharding any model: `load`, `parallelize` and `plan`. torch is imported late, while the ranks start."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwise.autoshard.handle.session import Session
from shardwise.checkpoint.adapters.files import read_adapter
from shardwise.checkpoint.source import ModelSource
from shardwise.config import HubOptions, LoadArguments, ModuleOptions, Options, ParallelizeArguments, PlanArguments
from shardwise.declarations import keywords_of, takes
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import InvalidArgument
from shardwise.host import Host
from shardwise.planning.cpu_fallback import on_gpus_or_cpus
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.kernel_fallback import KernelFallback
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.rank_start import setups_for
from shardwise.planning.sources import adapted_source
from shardwise.quantization.methods.bitsandbytes import keep_nf4
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.plan import Plan, read_plan
from shardwise.system import no_garbage_collection

if TYPE_CHECKING:
    import torch

    from shardwise.autoshard.modules.skeleton import Skeleton
    from shardwise.distributed.rank_mesh import RankMesh


@takes(LoadArguments)
def load(model: str | os.PathLike[str], **given: Any) -> Any:
    """Loads any transformers model sharded over several devices, for forward passes, `generate` or training.

    Each rank reads only its own shard of the checkpoint. To generate text quickly, use `LLM` instead.

    Returns:
        A handle that is called like the model, and has `close()`. With `mesh`, this rank's own module. With `mesh`
        and a LoRA as `adapter`, that is a `peft.PeftModel` whose adapter is trainable.

    Example:
        ```python
        with shardwise.load("sentence-transformers/all-MiniLM-L6-v2", tp=2) as model:
            states = model(input_ids=ids).last_hidden_state
        ```
    """
    arguments = LoadArguments(model, **given)
    options, mesh, plan = _read(arguments)
    if hasattr(model, "named_modules"):
        raise InvalidArgument("load takes a hub name or a folder. For a module in memory, use shardwise.parallelize.")
    source = adapted_source(model, options)
    adapter = read_adapter(source) if mesh and options.adapter is not None else None

    def skeleton(available: AvailableDevices) -> "Skeleton":
        from shardwise.autoshard.skeleton_builder import skeleton_from_checkpoint

        nonlocal adapter
        model_config = ModelConfig(model, options, Host(), available)
        if adapter:
            from shardwise.autoshard.worker.mesh.adapter import can_stay_apart

            base = model_config.beneath(adapter)
            if can_stay_apart(adapter, base, arguments.model_class):
                model_config = base
            else:
                adapter = None
        if mesh:
            keep_nf4(model_config.config)
        return skeleton_from_checkpoint(model_config, arguments.model_class, arguments.model_class is not None)

    split = partial(_split, skeleton, source.name, "transformers", mesh, plan, arguments.example_inputs, source)
    loaded = split(options) if mesh else on_gpus_or_cpus(split, options)
    if adapter is None:
        return loaded
    from shardwise.autoshard.worker.mesh.adapter import with_adapter

    return with_adapter(loaded, adapter)


@takes(ParallelizeArguments)
def parallelize(module: "torch.nn.Module", **given: Any) -> Any:
    """Shards a torch module that is already in memory. The module is not changed, and can be deleted afterwards.

    Returns:
        A handle that is called like the module, and has `close()`. With `mesh`, this rank's own module.
    """
    arguments = ParallelizeArguments(module, **given)
    options, mesh, plan = _read(arguments)
    from shardwise.autoshard.modules.skeleton import Skeleton

    if not hasattr(module, "named_modules"):
        raise InvalidArgument(
            f"parallelize takes a torch module, not {module!r}. For a name or folder, use shardwise.load."
        )
    for name, _ in (each for each in (*module.named_parameters(), *module.named_buffers()) if each[1].is_meta):
        raise InvalidArgument(
            f"{name} is on the meta device, so it has no values. Use shardwise.load, or shardwise.plan."
        )
    library = "transformers" if hasattr(module, "can_generate") else "torch"

    def skeleton(available: AvailableDevices) -> Skeleton:
        return Skeleton.of(module, available.runnable(options.dtype), options.quantize)

    split = partial(_split, skeleton, type(module).__name__, library, mesh, plan, arguments.example_inputs, None)
    return split(options) if mesh else on_gpus_or_cpus(split, options)


@takes(PlanArguments)
def plan(model: "str | os.PathLike[str] | torch.nn.Module", **given: Any) -> Plan:
    """Works out how `load` or `parallelize` would shard a model, without reading weights or starting ranks.

    Returns:
        The plan. Print it to see what each rank holds, or give it to `load` as `plan`.
    """
    arguments = PlanArguments(model, **given)
    options, model_class = _options(vars(arguments)), arguments.model_class
    with no_garbage_collection():
        from shardwise.autoshard.modules.skeleton import Skeleton
        from shardwise.autoshard.planner import Planner, warn_if_little_is_split
        from shardwise.autoshard.skeleton_builder import skeleton_for_plan

    available = AvailableDevices.find(options, Host())
    if isinstance(model, str | os.PathLike) or not hasattr(model, "named_modules"):
        skeleton = skeleton_for_plan(ModelConfig(model, options, Host(), available), model_class)
    elif stated := [name for name in (*keywords_of(HubOptions), "model_class") if given.get(name)]:
        raise InvalidArgument(f"{stated[0]} is for a hub name or a folder, not for a module in memory.")
    else:
        skeleton = Skeleton.of(model, options.dtype, options.quantize)
    _, found = Planner(skeleton.module, skeleton.quantized, options, arguments.example_inputs).lay_out(available)
    warn_if_little_is_split(found)
    return Plan(found)


def _options(arguments: Mapping[str, Any]) -> Options:
    return Options(**{name: arguments[name] for name in keywords_of(Options) if name in arguments})


def _read(arguments: ModuleOptions) -> "tuple[Options, RankMesh | None, ModulePlan | None]":
    """A mesh or a plan settles `tp`."""
    mesh = None
    if arguments.mesh is not None:
        from shardwise.distributed.mesh import rank_mesh

        mesh = rank_mesh(arguments.mesh)
    given = None if arguments.plan is None else read_plan(arguments.plan)
    if mesh and (arguments.tp not in ("auto", mesh.tp) or arguments.threads is not None):
        raise InvalidArgument(f"The ranks of {mesh} are running already. Leave out tp and threads.")
    if mesh and mesh.is_grid and arguments.shares is not None:
        raise InvalidArgument(f'The ranks of mode="{mesh.mode}" take equal parts. Leave out shares.')
    if mesh and mesh.world.size > mesh.tp and isinstance(devices := arguments.devices, list | tuple):
        if len(devices) != mesh.world.size:
            raise InvalidArgument(f"devices has {len(devices)} entries for {mesh.world.size} ranks. Give one for each.")
        arguments.devices = [devices[rank] for rank in mesh.tp_group.ranks]
    if arguments.tp == "auto" and (settled := mesh or given):
        arguments.tp = settled.tp
    options = _options(vars(arguments))
    if mesh:
        options.device_platform.require("training")
    return options, mesh, given


def _split(
    build: "Callable[[AvailableDevices], Skeleton]",
    name: str,
    library: str,
    mesh: "RankMesh | None",
    given: ModulePlan | None,
    inputs: Any,
    source: ModelSource | None,
    options: Options,
) -> Any:
    with ExitStack() as on_failure:

        def start_with(setups: Sequence[RankSetup]) -> Session:
            session = Session(setups, options.timeout)
            on_failure.callback(session.pool.close)
            return session

        def start(devices: list[str]) -> Session:
            return start_with(fallback.applied(setups_for(options, Host(), devices, library)))

        if mesh:
            from shardwise.autoshard.worker.mesh.devices import settle_on_mesh

            device, available = settle_on_mesh(options, mesh)
        else:
            available = AvailableDevices.find(options, Host())
        fallback = KernelFallback(name, options, available.gpus, in_engine=False)
        early = start(available.choices[0]) if len(available.choices) == 1 and not mesh else None
        with no_garbage_collection():
            from shardwise.autoshard.handle.launch import on_ranks
            from shardwise.autoshard.planner import Planner
            from shardwise.autoshard.worker.mesh.setup import on_mesh

        skeleton = build(available)
        for new in skeleton.untrained if mesh else ():  # a new head is there to be trained
            skeleton.quantized.pop(new, None)
        planner = Planner(skeleton.module, skeleton.quantized, options, inputs, given, trains=mesh is not None)
        if mesh:
            return on_mesh(skeleton, planner, mesh, device, source)
        handle = on_ranks(
            skeleton, planner, available, lambda devices: early or start(devices), start_with, fallback, source
        )
        on_failure.pop_all()
        return handle
