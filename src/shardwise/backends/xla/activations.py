"""Activation functions, each of `x` and the activation's parameters."""

from collections.abc import Callable
from functools import partial

import jax
from jax import nn
from jax import numpy as jnp

_gelu = partial(nn.gelu, approximate=False)


def _xielu(x: jax.Array, alpha_p: float, alpha_n: float, beta: float, eps: float) -> jax.Array:
    below = (beta + nn.softplus(alpha_n)) * (jnp.expm1(jnp.minimum(x, eps)) - x)
    return jnp.where(x > 0, nn.softplus(alpha_p) * x * x, below) + beta * x


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "linear": lambda x: x,
    "silu": nn.silu,
    "gelu": _gelu,
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "gelu_10": lambda x: jnp.clip(_gelu(x), -10, 10),
    "relu": nn.relu,
    "relu2": lambda x: jnp.square(nn.relu(x)),
    "relu6": nn.relu6,
    "leaky_relu": nn.leaky_relu,
    "hardswish": nn.hard_swish,
    "laplace": lambda x: 0.5 * jax.lax.erfc((0.707107 - x) / (0.282095 * 2**0.5)),
    "mish": nn.mish,
    "sigmoid": nn.sigmoid,
    "sqrtsoftplus": lambda x: jnp.sqrt(nn.softplus(x)),
    "tanh": jnp.tanh,
    "xielu": _xielu,
    "soft_cap": lambda x, cap: cap * jnp.tanh(x / cap),
}
