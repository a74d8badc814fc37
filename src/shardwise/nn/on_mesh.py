"""What a rank's part of a module needs when the user's own program calls, saves and copies it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.collectives.mesh import Mesh
from shardwise.errors import InvalidArgument
from shardwise.nn.gradients import averaged_inputs
from shardwise.sharding.plan import Plan
from shardwise.sharding.regions import owner_of

_RANK_KEY = "shardwise_rank"


def watch_entries(model: nn.Module, plan: Plan, mesh: Mesh) -> None:
    """The user may enter by any method of any module. The outermost one corrects its inputs' gradients."""
    is_inside = False

    def as_entry(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def entry(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside or torch._C._current_graph_task_id() != -1:  # checkpointed layers run again during backward
                return method(*args, **kwargs)
            args, kwargs = averaged_inputs(mesh, (args, kwargs))
            is_inside = True
            try:
                return method(*args, **kwargs)
            finally:
                is_inside = False

        return entry

    for path in {"", *(path for name in plan._splits for path in _ancestors(name))}:
        module = model.get_submodule(path)
        for name in _entry_names(module):
            setattr(module, name, as_entry(getattr(module, name)))


def guard_slices(model: Any, mesh: Mesh) -> None:
    """Refuses the ways in which one rank's slices could pass for another's, or for the whole."""
    own = [mesh.rank, mesh.tp]

    def mark(_module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        state[prefix + _RANK_KEY] = torch.tensor(own)

    def check(_module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if (saved := state.pop(prefix + _RANK_KEY, None)) is not None and saved.tolist() != own:
            raise InvalidArgument(
                f"This state_dict has the slices of rank {saved[0]} of {saved[1]}, but this is rank {mesh.rank} of "
                f"{mesh.tp}. Each rank must save and load its own."
            )

    model.register_state_dict_post_hook(mark)
    model.register_load_state_dict_pre_hook(check)
    for module in model.modules():
        module.__deepcopy__ = _refuse_copying
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = _refuse_saving


def _ancestors(name: str) -> Iterator[str]:
    while name := owner_of(name):
        yield name


def _entry_names(module: nn.Module) -> set[str]:
    """transformers' other methods reach the weights through a forward."""
    own = (each for each in type(module).__mro__ if each.__module__.split(".")[0] not in ("torch", "transformers"))
    methods = {name for each in own for name, value in vars(each).items() if inspect.isfunction(value)}
    return {"forward", *(name for name in methods if name[0] != "_" and not hasattr(nn.Module, name))}


def _refuse_copying(_memo: object) -> NoReturn:
    raise InvalidArgument("A copy of a split module would lose its sums over the ranks. Load or split it again.")


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InvalidArgument("save_pretrained would write only this rank's slices, which no program could load.")
