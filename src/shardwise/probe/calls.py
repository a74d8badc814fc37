"""A call that the probe makes, and the conditions under which it runs."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map, tree_map_only

from shardwise.modules.outputs import is_cache
from shardwise.nn.intercept import Intercept
from shardwise.probe.stand_in import OBSERVER, Use

_MOST_KEYS = 64
_MOST_STATE = 1 << 16  # items; a larger buffer that changes fails the check


class Stop(BaseException):
    """Ends a call once the probe has seen what it wanted."""


@dataclass(frozen=True)
class Call:
    kwargs: dict[str, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = ()
    method: str = "__call__"
    module: str = ""

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        args, kwargs = tree_map_only(Tensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def run(self, root: nn.Module, observer: Callable[[Use], None] = lambda use: None, grad: bool = False) -> Any:
        """None if it was stopped."""
        args, kwargs = cloned((self.args, self.kwargs))
        token = OBSERVER.set(observer)
        try:
            with _repeatable(root), torch.set_grad_enabled(grad), _short_attention():
                return getattr(root.get_submodule(self.module), self.method)(*args, **kwargs)
        except Stop:
            return None
        finally:
            OBSERVER.reset(token)


def cloned(value: Any) -> Any:
    """Since modules may write to their inputs."""

    def clone(leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf) if is_cache(leaf) else leaf

    return tree_map(clone, value)


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Undoes the caller's no_grad, inference_mode and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def _repeatable(root: nn.Module) -> Iterator[None]:
    """Buffers may hold a module's state, and the probe's copies share them."""
    states = [(each, each._version, each.detach().clone()) for each in root.buffers() if each.numel() <= _MOST_STATE]
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for buffer, version, values in states:
            if buffer._version != version:
                buffer.data.copy_(values)


def _short_attention() -> Intercept:
    """Images and audio have thousands of positions. A few keys show as much about the heads."""

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        mask = attn_mask if attn_mask is None else attn_mask[..., :_MOST_KEYS]
        key, value = key[..., :_MOST_KEYS, :], value[..., :_MOST_KEYS, :]
        return functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)

    return Intercept({functional.scaled_dot_product_attention: attend})
