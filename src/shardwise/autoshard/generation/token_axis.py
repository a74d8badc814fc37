"""Looking for operations that move values between tokens, outside attention and the recurrent mixers.

A comparison of short texts would miss one that reaches further than they are long, or that only large values trigger.
"""

import inspect
import re
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.probe.calls import ProbeMode
from shardwise.sharding.regions import paths_above, pattern_of

_STATE, _NO_STATE = re.compile(r"cache|past|(?<!hidden_)state$|mems"), {"use_cache", "cache_position"}
_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67)
_ALONG_AXIS = {"roll": 2, "flip": 1, "cumsum": 1, "cumprod": 1, "cummax": 1, "logcumsumexp": 1, "_softmax": 1}
_PICKING = {
    "index",
    "index_select",
    "gather",
    "nonzero",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}  # experts do
_INDEXING = ("index", "gather", "scatter", "new_", "embedding")


def unusual_length(model: nn.Module) -> int:
    """No size of the model's is a multiple of it, so an axis of that length is the tokens'."""
    sizes = {size for each in (*model.parameters(), *model.buffers()) for size in each.shape if size}
    return min(_PRIMES, key=lambda prime: sum(size % prime == 0 for size in sizes))


def outside_of(model: nn.Module, mixers: Collection[str]) -> set[str]:
    """The modules that are no part of those."""
    return {path for path, _ in model.named_modules() if {path, *paths_above(path)}.isdisjoint(mixers)}


def without_cache(model: nn.Module) -> set[str]:
    """The modules that are not given the model's cache, and are no part of one that is the last to get it."""
    takers = {
        path
        for path, each in model.named_modules()
        if any(map(_STATE.search, inspect.signature(each.forward).parameters.keys() - _NO_STATE))
    }
    last = takers - {above for path in takers - {""} for above in ("", *paths_above(path))}
    return set() if "" in last else outside_of(model, last) - takers


class TokenAxis(ProbeMode):
    """It watches some of a model's modules. Unless the tokens are packed, only activations with a batch axis count."""

    def __init__(self, model: nn.Module, tokens: int, watched: set[str], is_packed: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: str | None = None
        self._tokens, self._watched, self._is_packed, self._open = tokens, watched, is_packed, [""]
        self._places: dict[int, Tensor] = {}  # what was computed from the numbers of the rows
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, path))
            module.register_forward_hook(self._leave)

    def is_watching(self) -> bool:
        return self._open[-1] in self._watched

    def _enter(self, path: str, *_hook_arguments: Any) -> None:
        self._open.append(path)

    def _leave(self, *_hook_arguments: Any) -> None:
        self._open.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name, path = func.overloadpacket.__name__.removesuffix("_"), self._open[-1]
        if not self.found and self.is_watching() and self._mixes(name, args, result):
            self.found = f"{pattern_of(path) or 'its forward'} applies {name.strip('_')} across tokens"
        if self._is_packed and not self.found and self.is_watching() and self._counts(name, args, result):
            self.found = f"{pattern_of(path) or 'its forward'} computes with the tokens' places in the step"
        return result

    def _counts(self, name: str, args: Any, result: Any) -> bool:
        """Whether the rows' numbers have become values. As indices they are harmless."""
        results = [result] if isinstance(result, Tensor) else []
        is_start = name == "arange" and len(result) == self._tokens
        if name.startswith(_INDEXING) or not (is_start or any(id(each) in self._places for each in tensors_in(args))):
            return False
        self._places |= {id(each): each for each in results}
        return any(each.is_floating_point() for each in results)

    def _mixes(self, name: str, args: Any, result: Any) -> bool:
        given = [each for each in tensors_in(args) if self._tokens in each.shape]
        given = [each for each in given if each.is_floating_point() or name in _ALONG_AXIS]  # experts sort integers
        given = [each for each in given if self._is_packed or each.ndim >= 3]
        if not given or name in _PICKING:
            return False
        if name in _ALONG_AXIS:
            axes = args[_ALONG_AXIS[name]] if len(args) > _ALONG_AXIS[name] else range(given[0].ndim)
            return any(given[0].shape[axis] == self._tokens for axis in ([axes] if isinstance(axes, int) else axes))
        if name == "convolution":
            return self._tokens in args[0].shape[2:] and max(args[1].shape[2:]) > 1
        results = [result] if isinstance(result, Tensor) else list(tensors_in(result))
        return bool(results) and not any(size and size % self._tokens == 0 for size in results[0].shape)
