"""Float32 linear layers through oneDNN on AMD processors with AVX-512, where PyTorch's MKL has half the speed."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.global_tensor.parameters import parameter_shard
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.tensor import GlobalTensor, Unwrapped, from_local, placement_of, to_local
from shardwise.host import Host

_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**16  # below these, setting oneDNN up costs more than it gains


@cache
def is_faster_here() -> bool:
    """With AVX2 alone, the two tie in the forward pass, and oneDNN is up to a third slower in the backward one."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and Host().is_amd()


def reroute_linears(model: nn.Module) -> None:
    for layer in model.modules():
        is_conv1d = type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")
        is_usual = "forward" not in vars(layer) and (is_conv1d or type(layer).forward is nn.Linear.forward)
        if is_usual and not hasattr(layer._parameters.get("weight"), "held"):  # by a backend, which multiplies it
            layer.forward = partial(_forward, type(layer).forward, is_conv1d, layer)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With gradients that go the same way."""
    if not is_faster_here() or not _suits(x, weight, bias):
        return functional.linear(x, weight, bias)
    return _through_onednn(x, weight, bias)


def _forward(usual: Callable[..., Any], is_transposed: bool, layer: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    if isinstance(x, Tensor) and _has_own_values(weight := layer.weight):
        bias, rows = layer.bias, placement_of(x)
        with Unwrapped(x, weight, bias):
            has_rule = rows is None or (type(rows) is BatchShard and rows.axis < x.ndim - 1)
            if has_rule and _is_plain(weight) and _suits(x, weight := weight.T if is_transposed else weight, bias):
                result = _through_onednn(x, weight, bias)
                return from_local(result, rows) if rows else result
    return usual(layer, *args, **kwargs)


def _has_own_values(weight: Tensor) -> bool:
    split = parameter_shard(weight)
    return split is None or split.shows_shard()


def _suits(x: Any, weight: Tensor, bias: Tensor | None) -> bool:
    is_transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if is_transformed or not torch.backends.mkldnn.enabled or torch.is_autocast_enabled("cpu"):
        return False
    if not all(map(_is_plain, (x, weight) if bias is None else (x, weight, bias))) or weight.numel() < _LEAST_WEIGHTS:
        return False
    return bool(x.shape[-1:] == weight.shape[1:] and x.numel() >= _LEAST_ROWS * x.shape[-1])


def _through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = _Product.apply(x.flatten(0, -2), weight, bias)  # type: ignore[no-untyped-call]
    return torch.unflatten(rows, 0, x.shape[:-1])


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return False
    return bool(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.layout == torch.strided)


class _Product(torch.autograd.Function):
    """x [rows, inputs] @ weight [outputs, inputs].T + bias"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        # Each is kept only for the other's gradient, so a frozen layer holds no activations.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, None if bias is None else bias.contiguous(), "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = (to_local(each) if isinstance(each, GlobalTensor) else each for each in ctx.saved_tensors)
        return (
            None if weight is None else _Product.apply(gradient, weight.T, None),  # type: ignore[no-untyped-call]
            None if x is None else _Product.apply(gradient.T, x.T, None),  # type: ignore[no-untyped-call]
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )
