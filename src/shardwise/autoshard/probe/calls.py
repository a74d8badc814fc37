"""A call that the probe makes, and the conditions under which it runs."""

import copy
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from shardwise.autoshard.modules.outputs import is_cache, tensors_in
from shardwise.autoshard.probe.stand_in import OBSERVER, Use, noise
from shardwise.nn.intercept import Intercept
from shardwise.sharding.regions import join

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
    training: bool = False
    steady: bool = False  # without randomness, as a call in training always is

    @property
    def advice(self) -> str:
        """For an error about a call that the plan does not suit."""
        method = join("model", self.module, "" if self.method in ("forward", "__call__") else self.method)
        return (
            f"Put such a call among example_inputs, as in `lambda model: {method}(x)`, remove the region that it "
            "needs whole from the plan, or use tp=1."
        )

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        args, kwargs = tree_map_only(Tensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def run(self, root: nn.Module, observer: Callable[[Use], None] = lambda use: None, grad: bool = False) -> Any:
        """None if it was stopped."""
        args, kwargs = cloned((self.args, self.kwargs))
        token = OBSERVER.set(observer)
        steady = _steadily(root, self.training) if self.steady or self.training else nullcontext()
        try:
            with _repeatable(root), torch.set_grad_enabled(grad), _short_attention(), steady:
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


class ProbeMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it, which takes seconds


class _Steady(ProbeMode):
    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            self.has_drawn = True
            for tensor in tensors_in(result):
                if tensor.is_floating_point() or tensor.dtype == torch.bool:
                    tensor.fill_(0.5)
        return result


@contextmanager
def without_randomness() -> Iterator[_Steady]:
    """Dropout and noise become constants, since a slice would draw other numbers than the whole."""
    noise((1,))  # the stand-ins' own are drawn once
    with _Steady() as steady:  # type: ignore[no-untyped-call]
        yield steady


@contextmanager
def _steadily(root: nn.Module, in_training: bool) -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        random.seed(0)
        np.random.seed(0)
        if in_training:
            root.train()
        with without_randomness():
            yield
    finally:
        if in_training:
            root.eval()
        random.setstate(of_python)
        np.random.set_state(of_numpy)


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
            # Batch norm updates its running statistics without counting a version.
            if buffer._version != version or (buffer.ndim == 1 and not buffer.is_sparse and not buffer.equal(values)):
                buffer.data.copy_(values)


def _short_attention() -> Intercept:
    """Images and audio have thousands of positions. A few keys show as much about the heads."""

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        mask = attn_mask if attn_mask is None else attn_mask[..., :_MOST_KEYS]
        key, value = key[..., :_MOST_KEYS, :], value[..., :_MOST_KEYS, :]
        return functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)

    return Intercept({functional.scaled_dot_product_attention: attend})
