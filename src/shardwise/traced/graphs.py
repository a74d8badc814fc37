"""Tracing torch code into a graph of plain operations.

The tensors are fake, so Python cannot read their values, and a graph holds for all inputs of its shapes. torch itself
resolves views, writes in place and result types, which torchax's own tensors get wrong in places.
"""

import random
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._subclasses import fake_tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from shardwise.traced.refusals import refusal

_LIBRARY = torch.library.Library("shardwise", "FRAGMENT")
_LIBRARY.define("all_reduce(Tensor partial) -> Tensor")
_LIBRARY.impl("all_reduce", torch.empty_like, "Meta")
ALL_REDUCE = torch.ops.shardwise.all_reduce.default

_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _native_batch_norm_legit_no_training _unsafe_index elu native_batch_norm native_group_norm
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d
"""
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class _ReadsValues(Exception):
    pass


class _NoShortCuts(TorchFunctionMode):
    """These reach a tensor's storage without an operation, which the trace would miss."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor: Any = Tensor
        if func == tensor.data.__get__:
            return args[0].detach()
        is_traced = bool(args) and isinstance(args[0], Tensor) and torch._is_functional_tensor(args[0])
        if func == tensor.data.__set__ or (is_traced and func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)):
            raise _ReadsValues
        return func(*args, **kwargs or {})


def trace(call: str, function: Callable[[list[Tensor]], list[Tensor]], operands: Sequence[Tensor]) -> GraphModule:
    """Only the operands' shapes and dtypes are used. `call` names the function in errors."""
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(each.shape, dtype=each.dtype) for each in operands]

    def guarded(*tensors: Tensor) -> list[Tensor]:
        with _NoShortCuts():
            return function(list(tensors))

    drawn = _python_randomness()
    try:
        # With this flag, transformers neither keeps tensors in its caches nor looks at a mask's values.
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            functional = torch.func.functionalize(guarded)
            graph: GraphModule = make_fx(functional, _decompositions(), "fake", _allow_non_fake_inputs=True)(*fakes)
    except (*_NEEDS_VALUES, _ReadsValues) as error:
        raise refusal(
            call, f"its control flow or its shapes depend on a tensor's values, {_place_of(error)}"
        ) from error
    if _python_randomness() != drawn:
        raise refusal(call, "it draws random numbers in Python, and a program would repeat them")
    graph.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return graph


@cache
def _decompositions() -> dict[Any, Any]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()])
    return {**core_aten_decompositions(), **further, torch.ops.aten.var_mean.correction: _var_mean}


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _python_randomness() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _place_of(error: BaseException) -> str:
    """The model's own last line."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not any(f"/{name}/" in each.filename for name in ("torch", "shardwise/traced"))]
    frame = (own or frames)[-1]
    return f"in {frame.name} at {frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
