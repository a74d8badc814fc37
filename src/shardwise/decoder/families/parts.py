"""Pieces that several families are made of."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardwise.backends.interface import Activation, Rotary
from shardwise.decoder.description import ActivationSpec, LinearSpec, NormSpec
from shardwise.errors import ShardwiseError

Config = Any  # a transformers config; each family has its own attributes

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ACTIVATIONS = {
    "gelu_python": "gelu",
    "swish": "silu",
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **{name: name for name in ["gelu", "gelu_10", "quick_gelu", "silu", "relu", "relu2", "relu6", "hardswish"]},
    **{name: name for name in ["laplace", "linear", "mish", "sigmoid", "sqrtsoftplus", "tanh"]},
}


def linear(module: str, bias: bool = False, transposed: bool = False) -> LinearSpec:
    return LinearSpec(f"{module}.weight", f"{module}.bias" if bias else None, transposed)


def rms_norm(module: str, epsilon: float) -> NormSpec:
    return NormSpec(f"{module}.weight", None, epsilon, centered=False)


def layer_norm(module: str, epsilon: float, affine: bool = True) -> NormSpec:
    weight, bias = (f"{module}.weight", f"{module}.bias") if affine else (None, None)
    return NormSpec(weight, bias, epsilon, centered=True)


def activation(module: str, name: str) -> ActivationSpec:
    if name == "leaky_relu":
        return ActivationSpec(Activation("leaky_relu", (0.01,)))
    if name == "prelu":
        return ActivationSpec(Activation("leaky_relu"), ((f"{module}.weight", (1,)),))
    if name == "xielu":
        shapes = {"alpha_p": (1,), "alpha_n": (1,), "beta": (), "eps": ()}
        return ActivationSpec(Activation("xielu"), tuple((f"{module}.{k}", shape) for k, shape in shapes.items()))
    if name not in _ACTIVATIONS:
        raise ShardwiseError(f"The config names the unknown activation function {name!r}.")
    return ActivationSpec(Activation(_ACTIVATIONS[name]))


def plain_frequencies(base: float, dim: int) -> tuple[float, ...]:
    return tuple((1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)).tolist())


def rotary(config: Config, dim: int) -> Rotary:
    """Rotary positions over the first `dim` dimensions of a head."""
    kind = config.rope_parameters["rope_type"]
    if kind not in _ROPE_TYPES:
        raise ShardwiseError(f"The rope_type {kind!r} is not supported. These are: {', '.join(_ROPE_TYPES)}.")
    if kind == "default":
        return Rotary(plain_frequencies(config.rope_parameters["rope_theta"], dim))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    if len(frequencies) != (dim + 1) // 2:
        raise ShardwiseError(f"A {config.model_type} model cannot have a partial_rotary_factor.")
    return Rotary(tuple(frequencies.tolist()), float(scale))


def rotary_context_limit(config: Config) -> int:
    """Scaled positions reach further than max_position_embeddings, where a config leaves that unscaled."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    trained = rope.get("original_max_position_embeddings") or stated
    return int(max(stated, trained * (rope.get("factor") or 1)))
