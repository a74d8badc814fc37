"""Noticing that PEFT takes up a module on a mesh, without importing PEFT in programs that do not use it."""

import functools

from torch import nn

from shardwise.errors import InvalidArgument
from shardwise.nn.mesh_hooks import is_on_mesh
from shardwise.nn.mesh_state import ATTRIBUTE


@functools.cache
def watch_peft() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Each of PEFT's tuners and models stores the module that it wraps before it changes anything."""
    if name not in ("model", "base_model") or child is None:
        return
    if not any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__):
        return
    if ATTRIBUTE in vars(child):
        from shardwise.nn.adapters.peft_model import adopt

        adopt(parent, child)
    elif any(map(is_on_mesh, child.modules())):
        raise InvalidArgument(
            f"Give PEFT the module that shardwise.load or shardwise.parallelize returned, not this "
            f"{type(child).__name__}, which is a part of one or wraps one. target_modules chooses among its layers."
        )
