"""Splitting any model: `load`, `parallelize` and `plan`. torch is imported late, while the ranks start."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

from shardwise.autoshard.handle.session import Session
from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import InvalidArgument, check_keywords
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.rank_start import no_garbage_collection, setups_for
from shardwise.planning.xla_devices import NO_XLA_TRAINING
from shardwise.sharding.plan import Plan, read_plan

if TYPE_CHECKING:
    import torch

    from shardwise.autoshard.modules.skeleton import Skeleton
    from shardwise.distributed.mesh import Mesh

GivenPlan = Plan | Mapping[str, Any] | str | os.PathLike[str]
_CHECKPOINT_OPTIONS = (
    "config_overrides",
    "revision",
    "subfolder",
    "token",
    "cache_dir",
    "trust_remote_code",
    "model_class",
)


def load(
    model: str | os.PathLike[str],
    *,
    tp: int | Literal["auto"] = "auto",
    devices: "str | Sequence[str | torch.device]" = "auto",
    shares: Sequence[float] | None = None,
    dtype: "str | torch.dtype" = "auto",
    quantize: Literal["int8"] | None = None,
    threads: int | None = None,
    timeout: float = 120,
    all_reduce: Literal["auto", "nccl", "symmetric", "host"] = "auto",
    dump_programs: str | os.PathLike[str] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    random_weights: bool = False,
    adapter: str | os.PathLike[str] | None = None,
    model_class: type | str | None = None,
    example_inputs: Any = None,
    plan: GivenPlan | None = None,
    mesh: "Mesh | None" = None,
    **unknown: Any,
) -> Any:
    """Splits any transformers model, and returns a handle that is called like it. The first options are LLM's.

    Args:
        quantize: "int8" rounds the matrices of the linear layers while they are loaded.
        dump_programs: With devices="xla", a folder for the text of each program that is compiled.
        model_class: A model class or an Auto class, or its name. By default, the one that the config names.
        example_inputs: What to probe with: keywords, a tuple of arguments, a function that calls the model,
            or a list of these. By default they are made from the config.
        plan: A Plan, its JSON, or the path of that, in place of the one that probing would find.
        mesh: Under `launch` or torchrun. The result is then this rank's own module.
    """
    options, given = _options(dict(locals()))

    def skeleton(site: AvailableDevices) -> "Skeleton":
        from shardwise.autoshard.planner import skeleton_from_checkpoint

        blueprint = ModelConfig(model, options, Host(), site)
        return skeleton_from_checkpoint(blueprint, model_class, may_add_head=model_class is not None)

    if hasattr(model, "named_modules"):
        raise InvalidArgument("load takes a hub name or a folder. For a module in memory, use shardwise.parallelize.")
    return _split(skeleton, "transformers", options, example_inputs, given, mesh, options.adapted_source(model))


def parallelize(
    module: "torch.nn.Module",
    *,
    tp: int | Literal["auto"] = "auto",
    devices: "str | Sequence[str | torch.device]" = "auto",
    shares: Sequence[float] | None = None,
    dtype: "str | torch.dtype" = "auto",
    quantize: Literal["int8"] | None = None,
    threads: int | None = None,
    timeout: float = 120,
    all_reduce: Literal["auto", "nccl", "symmetric", "host"] = "auto",
    dump_programs: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    plan: GivenPlan | None = None,
    mesh: "Mesh | None" = None,
    **unknown: Any,
) -> Any:
    """Like `load`, for a module in memory. The module stays as it is, and can be deleted afterwards."""
    options, given = _options(dict(locals()))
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

    def skeleton(site: AvailableDevices) -> Skeleton:
        return Skeleton.of(module, site.runnable(options.dtype), options.wants_int8())

    return _split(skeleton, library, options, example_inputs, given, mesh)


def plan(
    model: "str | os.PathLike[str] | torch.nn.Module",
    *,
    tp: int | Literal["auto"] = "auto",
    shares: Sequence[float] | None = None,
    dtype: "str | torch.dtype" = "auto",
    quantize: Literal["int8"] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    model_class: type | str | None = None,
    example_inputs: Any = None,
    **unknown: Any,
) -> Plan:
    """The plan that `load` or `parallelize` would use. No weights are fetched or read, and no ranks start."""
    arguments = dict(locals())
    options, _ = _options(arguments)
    with no_garbage_collection():
        from shardwise.autoshard.modules.skeleton import Skeleton
        from shardwise.autoshard.planner import Planner, skeleton_from_config, warn_if_little_is_split

    site = AvailableDevices.find(options, Host())
    if isinstance(model, str | os.PathLike) or not hasattr(model, "named_modules"):
        skeleton = skeleton_from_config(ModelConfig(model, options, Host(), site), model_class)
    elif stated := [name for name in _CHECKPOINT_OPTIONS if arguments[name]]:
        raise InvalidArgument(f"{stated[0]} is for a hub name or a folder, not for a module in memory.")
    else:
        skeleton = Skeleton.of(model, options.dtype, options.wants_int8())
    _, found = Planner(skeleton.module, skeleton.int8, options, example_inputs).lay_out(site)
    warn_if_little_is_split(found)
    return found


def _options(arguments: dict[str, Any]) -> tuple[Options, Plan | None]:
    check_keywords(arguments["unknown"], arguments.keys() - {"model", "module", "unknown"})
    mesh, given = arguments.get("mesh"), None if arguments.get("plan") is None else read_plan(arguments["plan"])
    if mesh is not None and type(mesh).__name__ != "Mesh":
        raise InvalidArgument(f"mesh must be a shardwise.Mesh, not {mesh!r}.")
    if mesh and arguments["quantize"]:
        raise InvalidArgument("quantize cannot go with mesh, since int8 weights have no gradients. Leave one out.")
    if mesh and (arguments["tp"] not in ("auto", mesh.tp) or arguments["threads"] is not None):
        raise InvalidArgument(f"The ranks of {mesh} are running already. Leave out tp and threads.")
    if mesh and mesh._is_grid and arguments["shares"] is not None:
        raise InvalidArgument(f'The ranks of mode="{mesh.mode}" take equal parts. Leave out shares.')
    if mesh and mesh._ranks > mesh.tp and isinstance(devices := arguments["devices"], list | tuple):
        if len(devices) != mesh._ranks:
            raise InvalidArgument(f"devices has {len(devices)} entries for {mesh._ranks} ranks. Give one for each.")
        arguments["devices"] = [devices[rank] for rank in mesh._splitting.ranks]
    if arguments["tp"] == "auto" and (settled := mesh or given):
        arguments["tp"] = settled.tp
    options = Options(**{name: value for name, value in arguments.items() if name in Options.__annotations__})
    if mesh and options.on_xla:
        raise InvalidArgument(NO_XLA_TRAINING)
    options.wants_int8()  # refuses another kind before any rank starts
    return options, given


def _split(
    build: "Callable[[AvailableDevices], Skeleton]",
    library: str,
    options: Options,
    inputs: Any,
    given: Plan | None,
    mesh: "Mesh | None",
    source: ModelSource | None = None,
) -> Any:
    with ExitStack() as on_failure:

        def start_with(setups: Sequence[RankSetup]) -> Session:
            session = Session(setups, options.timeout)
            on_failure.callback(session.pool.close)
            return session

        def start(devices: list[str]) -> Session:
            return start_with(setups_for(options, Host(), devices, library))

        if mesh:
            from shardwise.autoshard.mesh.devices import settle_on_mesh

            device, site = settle_on_mesh(options, mesh)
        else:
            site = AvailableDevices.find(options, Host())
        early = start(site.choices[0]) if len(site.choices) == 1 and not mesh else None
        with no_garbage_collection():
            from shardwise.autoshard.handle.launch import on_ranks
            from shardwise.autoshard.mesh.setup import on_mesh
            from shardwise.autoshard.planner import Planner

        skeleton = build(site)
        planner = Planner(skeleton.module, skeleton.int8, options, inputs, given, trains=mesh is not None)
        if mesh:
            return on_mesh(skeleton, planner, mesh, device, source)
        handle = on_ranks(skeleton, planner, site, lambda devices: early or start(devices), start_with, source)
        on_failure.pop_all()
        return handle
