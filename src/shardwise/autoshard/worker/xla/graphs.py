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
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from shardwise.errors import ShardwiseError

_LIBRARY = torch.library.Library("shardwise", "FRAGMENT")
_LIBRARY.define("all_reduce(Tensor partial) -> Tensor")
_LIBRARY.impl("all_reduce", torch.empty_like, "Meta")
ALL_REDUCE = torch.ops.shardwise.all_reduce.default

_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _native_batch_norm_legit_no_training _unsafe_index elu native_batch_norm
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d
"""
_READ_STORAGE = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_DATA: Any = Tensor.data


def refusal(call: str, reason: str, advice: str = 'Use devices="cpu" or "cuda".') -> ShardwiseError:
    return ShardwiseError(f"{call} cannot run on XLA devices: {reason}. {advice}")


class _ReadsValues(Exception):
    pass


_NEEDS_VALUES = (_ReadsValues, fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class _Watch(TorchFunctionMode):
    """Remembers an attempt to read values, since the model might catch the error and take another way."""

    place: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func == _DATA.__get__:  # `data` bypasses the trace
                return args[0].detach()
            if func == _DATA.__set__ or (func in _READ_STORAGE and torch._is_functional_tensor(args[0])):
                raise _ReadsValues
            return func(*args, **kwargs or {})
        except _NEEDS_VALUES:
            self.place = self.place or _models_line()
            raise


def trace(call: str, function: Callable[[list[Tensor]], list[Tensor]], operands: Sequence[Tensor]) -> GraphModule:
    """Only the operands' shapes and dtypes are used. `call` names the function in errors."""
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(each.shape, dtype=each.dtype) for each in operands]

    def guarded(*tensors: Tensor) -> list[Tensor]:
        with watch:
            return function(list(tensors))

    watch, drawn = _Watch(), _python_randomness()
    try:
        # transformers then neither keeps tensors in its caches nor looks at a mask's values.
        as_compiler = mock.patch.object(torch.compiler, "is_compiling", lambda: True)
        with as_compiler, mock.patch.object(torch.autograd.Function, "apply", classmethod(_forward_only)):
            graph = _graph_of(guarded, fakes)
        if any(map(_writes_a_result, graph.graph.nodes)):  # within a function of torch's, such as rms_norm
            graph = _graph_of(graph, fakes)
    except _NEEDS_VALUES as error:
        watch.place = watch.place or f"in {error}"
    except Exception:
        if watch.place is None:
            raise
    if watch.place:
        raise refusal(call, f"its control flow or its shapes depend on a tensor's values, {watch.place}")
    if _python_randomness() != drawn:
        raise refusal(call, "it draws random numbers in Python, and a program would repeat them")
    graph.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return graph


def _graph_of(function: Callable[..., Any], fakes: Sequence[Tensor]) -> GraphModule:
    functional = torch.func.functionalize(function)
    graph: GraphModule = make_fx(functional, _decompositions(), "fake", _allow_non_fake_inputs=True)(*fakes)
    return graph


def _writes_a_result(node: Any) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable and node.args[0].op == "call_function"


def _forward_only(function: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of a custom autograd function's `apply`, which `functionalize` refuses."""
    if function.setup_context is not torch.autograd.Function.setup_context:
        return function.forward(*args, **kwargs)
    context: Any = torch.autograd.function.FunctionCtx()
    context.needs_input_grad = (False,) * len(args)
    return function.forward(context, *args, **kwargs)


@cache
def _decompositions() -> dict[Any, Any]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()])
    ours = {torch.ops.aten.var_mean.correction: _var_mean, torch.ops.aten.native_group_norm.default: _group_norm}
    return {**core_aten_decompositions(), **further, **ours}


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's own decomposition depends on strides, and torchax's is a loop."""
    grouped = x.reshape(batch, groups, channels // groups * area).to(torch.promote_types(x.dtype, torch.float32))
    normed, mean, scale = torch.native_layer_norm(grouped, grouped.shape[-1:], None, None, eps)
    normed = normed.view(batch, channels, area)
    normed = normed if weight is None else normed * weight.unsqueeze(-1)
    normed = normed if bias is None else normed + bias.unsqueeze(-1)
    return normed.view(x.shape).to(x.dtype), mean.squeeze(-1), scale.squeeze(-1)


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _python_randomness() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _models_line() -> str:
    passed_over = "/torch/", "/shardwise/autoshard/worker/xla/"
    frames = reversed(traceback.extract_stack())
    frame = next(each for each in frames if not any(folder in each.filename for folder in passed_over))
    return f"in {frame.name} at {frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
