"""Float32 linear layers through oneDNN on AMD processors, where PyTorch's default, MKL, runs at half the speed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.nn.sharded import Sharded
from shardwise.ranks.host import Host

_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**16  # below these, setting oneDNN up costs more than it gains


def is_faster_here() -> bool:
    return torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available() and Host().is_amd()


def reroute_linears(model: nn.Module) -> None:
    for layer in model.modules():
        is_conv1d = type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")
        if "forward" not in vars(layer) and (is_conv1d or type(layer).forward is nn.Linear.forward):
            layer.forward = partial(_forward, type(layer).forward, is_conv1d, layer)


def _forward(usual: Callable[..., Any], is_transposed: bool, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not _is_plain_call():
        return usual(layer, *args, **kwargs)
    x, weight, bias = args[0].whole() if isinstance(args[0], Sharded) else args[0], layer.weight, layer.bias
    if not all(map(_is_plain, (x, weight) if bias is None else (x, weight, bias))) or weight.numel() < _LEAST_WEIGHTS:
        return usual(layer, x)
    weight = weight.T if is_transposed else weight
    if x.shape[-1:] != weight.shape[1:] or x.numel() < _LEAST_ROWS * x.shape[-1]:
        return usual(layer, x)
    return _Product.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])  # type: ignore[no-untyped-call]


def _is_plain_call() -> bool:
    is_transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return bool(torch.backends.mkldnn.enabled) and not is_transformed and not torch.is_autocast_enabled("cpu")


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
        x, weight = ctx.saved_tensors
        return (
            None if weight is None else _Product.apply(gradient, weight.T, None),  # type: ignore[no-untyped-call]
            None if x is None else _Product.apply(gradient.T, x.T, None),  # type: ignore[no-untyped-call]
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )
