"""The activation functions of `reference/activations.py`."""

import triton
import triton.language as tl

from shardwise.backends.cuda.kernels.numerics import tanh
from shardwise.backends.interface import Activation


def arguments_of(activation: Activation | None) -> tuple[tuple[float, ...] | None, str]:
    """A kernel's `parameters` and FUNCTION."""
    return (tuple(map(float, activation.parameters)) or None, activation.function) if activation else (None, "linear")


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _normal_mass(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return _at_least(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _at_least(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Unlike tl.maximum, it keeps a NaN."""
    return tl.where(x < least, least, x)


@triton.jit
def _within(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.where(x > most, most, _at_least(x, least))


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr, parameters: tl.tuple) -> tl.tensor:
    if FUNCTION == "silu":
        x *= _sigmoid(x)
    elif FUNCTION == "gelu":
        x *= _normal_mass(x)
    elif FUNCTION == "gelu_tanh":
        x *= _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "quick_gelu":
        x *= _sigmoid(1.702 * x)
    elif FUNCTION == "gelu_10":
        x = _within(x * _normal_mass(x), -10.0, 10.0)
    elif FUNCTION == "relu":
        x = _at_least(x, 0.0)
    elif FUNCTION == "relu2":
        x = _at_least(x, 0.0) * _at_least(x, 0.0)
    elif FUNCTION == "relu6":
        x = _within(x, 0.0, 6.0)
    elif FUNCTION == "leaky_relu":
        x = tl.where(x < 0, x * parameters[0], x)
    elif FUNCTION == "hardswish":
        x *= _within(x + 3, 0.0, 6.0) / 6
    elif FUNCTION == "laplace":
        x = _normal_mass((x - 0.707107) / 0.282095)
    elif FUNCTION == "mish":
        x *= tanh(_softplus(x))
    elif FUNCTION == "sigmoid":
        x = _sigmoid(x)
    elif FUNCTION == "sqrtsoftplus":
        x = tl.sqrt(_softplus(x))
    elif FUNCTION == "tanh":
        x = tanh(x)
    elif FUNCTION == "xielu":
        zeros, beta = tl.zeros_like(x), parameters[2]
        above = _softplus(zeros + parameters[0]) * x * x
        below = (beta + _softplus(zeros + parameters[1])) * (tl.exp(tl.minimum(x, parameters[3])) - 1 - x)
        x = tl.where(x > 0, above, below) + beta * x
    elif FUNCTION == "clamped_swiglu":
        x = tl.where(x > parameters[1], parameters[1], x)
        x *= _sigmoid(parameters[0] * x)
    elif FUNCTION == "soft_cap":
        x = parameters[0] * tanh(x / parameters[0])
    else:
        tl.static_assert(FUNCTION == "linear", "unknown activation")
    return x


@triton.jit
def gated(x: tl.tensor, gate: tl.tensor, FUNCTION: tl.constexpr, parameters: tl.tuple) -> tl.tensor:
    if FUNCTION == "clamped_swiglu":
        x = _within(x, -parameters[1], parameters[1]) + 1
    return x * activate(gate, FUNCTION, parameters)
