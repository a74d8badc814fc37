"""Activation functions, each of `x` and the activation's parameters."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.interface import Activation


def _xielu(x: torch.Tensor, alpha_p: float, alpha_n: float, beta: float, eps: float) -> torch.Tensor:
    positive, negative = functional.softplus(
        torch.tensor([alpha_p, alpha_n], dtype=torch.float32, device="cpu")
    ).tolist()
    curve = torch.where(x > 0, positive * x * x, (beta + negative) * (x.clamp(max=eps).expm1() - x))
    return curve + beta * x


FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "linear": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_10": lambda x: functional.gelu(x).clamp(-10, 10),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "hardswish": functional.hardswish,
    "laplace": lambda x: torch.special.ndtr((x - 0.707107) / 0.282095),
    "mish": functional.mish,
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: functional.softplus(x).sqrt(),
    "tanh": torch.tanh,
    "xielu": _xielu,
    "clamped_swiglu": lambda x, alpha, limit: x.clamp(max=limit) * torch.sigmoid(alpha * x.clamp(max=limit)),
    "soft_cap": lambda x, cap: cap * torch.tanh(x / cap),
}


def activated(out: Tensor, gate: Tensor | None, activation: Activation | None) -> Tensor:
    """The result of a Projection, from the products of its matrix and its gate."""
    if activation is None:
        return out
    function, parameters = FUNCTIONS[activation.function], activation.parameters
    if gate is None:
        return function(out, *parameters)
    if activation.function == "clamped_swiglu":
        out = out.clamp(-parameters[1], parameters[1]) + 1
    return function(gate, *parameters) * out
