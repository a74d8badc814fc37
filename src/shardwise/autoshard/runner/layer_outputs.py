"""Keeping what each layer gives, for requests that ask for hidden states."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.tensors.module_tree import repeated_layers


class LayerOutputs(threading.local):
    """Each thread has its own, since forwards may run in lockstep."""

    def __init__(self) -> None:
        self.by_layer: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[list[str]]:
        """Yields the layers' names."""
        names = list(repeated_layers(model))
        with contextlib.ExitStack() as hooks:
            for name in names:
                layer = model.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(self._keep, name), prepend=True))
            yield names

    def take(self) -> dict[str, Tensor]:
        """[tokens, width] from the first call of each that has run."""
        taken, self.by_layer = self.by_layer, {}
        return taken

    def _keep(self, name: str, _layer: nn.Module, _args: Any, output: Any) -> None:
        if name not in self.by_layer and (tensor := next(tensors_in(output), None)) is not None:
            by_token = tensor[0].flatten(1) if tensor.ndim > 2 and len(tensor) == 1 else tensor.flatten(0, -2)
            self.by_layer[name] = by_token.detach().clone()
