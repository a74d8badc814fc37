"""The trainable copies that `modules_to_save` makes of modules. Each is sharded and wired like its original."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.global_tensor import as_local
from shardwise.global_tensor.dispatch import OF_MODEL
from shardwise.nn.mesh_hooks import refuse_copying
from shardwise.nn.mesh_state import RUNS_AS, MeshState
from shardwise.nn.watch import as_part_of
from shardwise.sharding.regions import join


@as_local()
def copy_shard(real: Mapping[Tensor, Tensor], module: nn.Module, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy` would. `real` has the tensors for which the module holds stand-ins now."""

    def copied(tensor: Tensor) -> Tensor:
        if id(tensor) not in memo:
            values = real.get(tensor, tensor).detach().clone(memory_format=torch.contiguous_format)
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
        own: Tensor = memo[id(tensor)]
        return own

    twin: Any = object.__new__(type(module))
    fields = {name: each for name, each in vars(module).items() if name != "named_parameters"}
    vars(twin).update({name: copy.copy(each) if isinstance(each, dict) else each for name, each in fields.items()})
    vars(twin)[RUNS_AS] = module
    for table in (twin._parameters, twin._buffers):
        for name, tensor in [(name, each) for name, each in table.items() if each is not None]:
            if table is twin._parameters and not isinstance(real.get(tensor, tensor), nn.Parameter):
                vars(twin)[name] = real[dict.pop(table, name)]  # it is on another stage
            else:
                table[name] = copied(tensor)
    twin._modules = {
        name: None if each is None else copy_shard(real, each, memo) for name, each in module._modules.items()
    }
    for name, method in fields.items():
        if callable(method) and callable(getattr(type(module), name, None)):
            vars(twin)[name] = _as_twin(module, twin, method)
    refuse_copying(twin)
    return twin


def _as_twin(module: nn.Module, twin: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """The wiring around a method is bound to the original, which therefore runs it with the copy's attributes."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        for name, tensor in twin._parameters.items():
            as_part_of(tensor, dict.get(module._parameters, name, tensor))  # type: ignore[arg-type]
        own = vars(module)
        object.__setattr__(module, "__dict__", vars(twin))
        try:
            return method(*args, **kwargs)
        finally:
            object.__setattr__(module, "__dict__", own)

    return run


def place_copy(wrapper: Any, path: str, adapter: str, state: MeshState) -> list[str]:
    """Tells the state how the copy is sharded. Returns the names of its tensors that are alike on all ranks."""
    source, target = join(path, "original_module"), join(path, "modules_to_save", adapter)
    tables: list[dict[str, Any]] = [state.splits, state.blocks, state.holders]
    for table in tables:
        table |= {target + name[len(source) :]: each for name, each in table.items() if name.startswith(f"{source}.")}
    # `prepare` sees to a module that the user has made on each rank.
    own = wrapper.original_module.named_parameters()
    return [join(target, name) for name, each in own if OF_MODEL in vars(each)]
