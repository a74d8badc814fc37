"""Running a recurrent mixer for each sequence of a packed step, on that sequence's own state."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from shardwise.autoshard.modules.outputs import is_cache
from shardwise.autoshard.modules.stage import Ended
from shardwise.autoshard.runner.route import Mixer
from shardwise.backends.interface import NO_STATE, Chunk

_CHUNK_TOKENS = 16
RunAll = Callable[[Sequence[Callable[[], Any]]], list[Any]]


def in_turn(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    return [task() for task in tasks]


def with_short_chunks(model: nn.Module) -> nn.Module:
    """Mamba-2's scan in plain PyTorch pads a text to whole chunks, whose cost grows with their size squared."""
    for module in model.modules():
        if hasattr(module, "A_log") and type(size := vars(module).get("chunk_size")) is int:
            vars(module)["chunk_size"] = min(size, _CHUNK_TOKENS)
    return model


def empty_cache(model: nn.Module, first_layer: str, device: str) -> Any:
    """As the model makes it for a new sequence."""
    found = []

    def keep(_layer: nn.Module, args: Any, kwargs: Any) -> None:
        found.append(next(filter(is_cache, (*args, *kwargs.values()))))
        raise Ended

    hook = model.get_submodule(first_layer).register_forward_pre_hook(keep, with_kwargs=True)
    with hook, contextlib.suppress(Ended), torch.no_grad():
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=True)
    return found[0]


class MixerStates:
    """It takes the place of the mixer's forward. A slot holds a cache in which only this mixer has written."""

    def __init__(self, module: nn.Module, mixer: Mixer, empty: Any, run_all: RunAll) -> None:
        self._forward, self._argument, self._run_all = module.forward, mixer.argument, run_all
        self._slots = {NO_STATE: empty}
        layers = getattr(empty, "layers", ()) if mixer.cache_layers else ()
        self._shared = {id(layer): layer for index, layer in enumerate(layers) if index not in mixer.cache_layers}
        self.chunks: Sequence[Chunk] = ()
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        *starts, tokens = accumulate((len(chunk.tokens) for chunk in self.chunks), initial=0)
        pairs = zip(self.chunks, starts, strict=True)
        by_chunk = self._run_all([partial(self._run, chunk, start, tokens, (args, kwargs)) for chunk, start in pairs])
        return tree_map(_joined, *(output for outputs in by_chunk for output in outputs))

    def _run(self, chunk: Chunk, start: int, tokens: int, arguments: Any) -> list[Any]:
        outputs = []
        for count, source, target in chunk.segments:
            if source != target:
                self._slots[target] = copy.deepcopy(self._slots[source], dict(self._shared))
            args, kwargs = tree_map(partial(_rows, tokens, slice(start, start + count)), arguments)
            if isinstance(place := self._argument, int):
                args = *args[:place], self._slots[target], *args[place + 1 :]
            else:
                kwargs[place] = self._slots[target]
            outputs.append(self._forward(*args, **kwargs))
            start += count
        return outputs


def _rows(tokens: int, own: slice, value: Any) -> Any:
    return value[:, own] if isinstance(value, Tensor) and value.shape[:2] == (1, tokens) else value


def _joined(*parts: Any) -> Any:
    return torch.cat(parts, 1) if isinstance(parts[0], Tensor) and len(parts) > 1 else parts[0]
