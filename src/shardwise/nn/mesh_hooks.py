"""What a rank's shard of a module needs when the user's own program calls, saves and copies it."""

import functools
import inspect
from collections.abc import Callable
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local, batch_shard_in, by_rows
from shardwise.global_tensor.scope import scope
from shardwise.nn.gradients import averaged_inputs, correct_hidden_states
from shardwise.nn.input_check import Samples, samples_of
from shardwise.nn.mesh_state import ATTRIBUTE, MeshState
from shardwise.nn.sharded import full_tensors
from shardwise.sharding.modes import check_rows
from shardwise.sharding.regions import paths_above

_RANK_KEY = "shardwise_rank"


def watch_entries(model: nn.Module, state: MeshState) -> None:
    """The user may enter by any method of any module. The outermost one sees to randomness and inputs' gradients."""

    def counted(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            state.open_forwards += 1
            try:
                return forward(*args, **kwargs)
            finally:
                state.open_forwards -= 1

        return run

    outermost = [name for name, each in model.named_children() if any(each.children()) and state.mesh.dp > 1]
    for path in {"", *outermost, *(path for name in state.splits | state.blocks for path in paths_above(name))}:
        module = model.get_submodule(path)
        if state.blocks:
            module.forward = counted(module.forward)
        for name in entry_names(module):
            setattr(module, name, as_entry(module, getattr(module, name), state))


def as_entry(module: nn.Module, method: Callable[..., Any], state: MeshState) -> Callable[..., Any]:
    """The method, for when it is the outermost one that runs."""
    running = scope.inside(module)(method)

    @functools.wraps(method)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # it cannot follow the sums between the ranks
            return torch.compiler.disable(entry)(*args, **kwargs)
        if state.is_running:
            return running(*args, **kwargs)
        is_divided = bool((rows := batch_shard_in((args, kwargs))) and rows.group)
        args, kwargs = averaged_inputs(state.mesh, full_tensors((args, kwargs)), is_divided)
        is_model = module is state.model or hasattr(
            module, "can_generate"
        )  # other submodules may take a rank's channels
        is_whole = is_model and (state.mesh.tp > 1 or is_divided)
        samples = samples_of(args, kwargs) if is_whole else {}
        # Stages overlap their micro-batches, so each of those needs a stream of its own also in eval mode.
        with state.entered(module.training or bool(state.stage and torch.is_grad_enabled()), samples, is_divided):
            _check_rows(samples, state)
            output = full_tensors(running(*args, **kwargs))
        correct_hidden_states(output, state.mesh)
        return output

    return entry


def watch_columns(model: nn.Module, state: MeshState) -> None:
    """From a column's output to the next sum, activations are split, so each rank draws its own numbers."""

    def split_stream(*_: Any) -> None:
        state.rng.turn(is_split=True)

    def on_split_stream(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            split_stream()
            return forward(*args, **kwargs)

        return run

    regions = state.plan.regions.values() if state.plan else ()
    split_outputs = {site for region in regions for site in region.split_outputs}
    for site in state.modules_of_style("column"):
        module = model.get_submodule(site)
        if site in split_outputs:
            module.register_forward_hook(split_stream)
        else:  # a hook would run before `watch_entries` has seeded the stream, if the user calls this module
            module.forward = on_split_stream(module.forward)


def guard_slices(model: Any, state: MeshState) -> None:
    """Refuses the ways in which one rank's shards could pass for another's, or for the whole.

    With adapters, a state_dict's tensors look whole instead, since PEFT saves and loads through it.
    """
    mesh = state.mesh
    own = [mesh.tp_rank, mesh.tp, *(mesh.grid[1:] if mesh.is_grid else ())]

    def mark(_module: nn.Module, state_dict: dict[str, Any], prefix: str, _metadata: Any) -> None:
        if not state.lora:
            state_dict[prefix + _RANK_KEY] = torch.tensor(own)

    def check(_module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        if (saved := state_dict.pop(prefix + _RANK_KEY, None)) is not None and saved.tolist() != own:
            raise InvalidArgument(
                f"This state_dict has the shards of rank {saved[0]} of {saved[1]}, but this is rank {own[0]} of "
                f"{mesh.tp} in mode {mesh.mode}. Each rank must save and load its own, in one mode."
            )
        for name in state.holders if state.lora else ():
            if mesh.pp_rank not in state.stages_of(name):
                state_dict.pop(prefix + name, None)

    def on_shards(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            return (method if state.lora else as_local()(method))(*args, **kwargs)

        return run

    model.register_state_dict_post_hook(mark)
    model.register_load_state_dict_pre_hook(check)
    for method in ("state_dict", "load_state_dict"):
        setattr(model, method, on_shards(getattr(model, method)))
    model._ddp_params_and_buffers_to_ignore = model._is_accelerate_prepared = _RefusingWrappers()
    refuse_saving(model)
    if mesh.tp > 1:
        refuse_loading_adapters(model)


class _RefusingWrappers:
    """DistributedDataParallel and accelerate read this first. They would take the ranks' shards for copies."""

    def __iter__(self) -> NoReturn:
        raise InvalidArgument(
            "DistributedDataParallel, accelerate and transformers' Trainer take each rank for a copy of the model, but "
            "these ranks hold its shards. Use shardwise.train.prepare, or shardwise.train.Trainer in place of "
            "transformers'. Import TRL's trainers from shardwise.trl, and give any other to shardwise.train.on_mesh."
        )

    __bool__ = __iter__


def divide_experts(model: nn.Module) -> None:
    """transformers' experts treat each token alone, but sort the tokens by expert, which no rule could follow."""
    for module in model.modules():
        if hasattr(module, "_apply_gate") and type(module).__module__.startswith("transformers."):
            module.forward = by_rows(module.forward)


def refuse_copying(model: Any) -> None:
    for module in model.modules():
        module.__deepcopy__ = _refuse_copying


def is_on_mesh(module: nn.Module) -> bool:
    """Also true of a submodule, where there are several ranks."""
    return ATTRIBUTE in vars(module) or vars(module).get("__deepcopy__") is _refuse_copying


def refuse_saving(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = _refuse_saving


def refuse_loading_adapters(model: Any) -> None:
    if hasattr(model, "load_adapter"):
        model.load_adapter = _refuse_loading


def _check_rows(samples: Samples, state: MeshState) -> None:
    for name, (shape, _, is_whole_batch) in islice(samples.items(), 1):
        if len(shape) > 1 and not is_whole_batch and state.mesh.is_grid and not state.takes_any_batch:
            check_rows(name.capitalize() if " " in name else name, shape[0], state.mesh.grid.rows, state.mesh.mode)


def entry_names(module: nn.Module) -> set[str]:
    """transformers' other methods reach the weights through a forward."""
    own = (each for each in type(module).__mro__ if each.__module__.split(".")[0] not in ("torch", "transformers"))
    methods = {name for each in own for name, value in vars(each).items() if inspect.isfunction(value)}
    return {"forward", *(name for name in methods if name[0] != "_" and not hasattr(nn.Module, name))}


def _refuse_copying(_memo: object) -> NoReturn:
    raise InvalidArgument("A copy of a module on a mesh would lose its sums over the ranks. Load or split it again.")


def _refuse_loading(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InvalidArgument(
        "transformers' load_adapter does not work on a mesh. Use peft.PeftModel.from_pretrained(model, folder)."
    )


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InvalidArgument(
        "This rank has only its shard of the model. Call shardwise.train.save_pretrained(model, folder) on every rank."
    )
