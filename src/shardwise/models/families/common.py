"""Pieces that several families are made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.activations import ACT2CLS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardwise.backends.interface import Activation, Rotary
from shardwise.errors import ShardwiseError
from shardwise.models.layers.mlp import MlpSpec
from shardwise.models.weight_specs import ActivationSpec, LinearSpec, NormSpec

Config = Any  # a transformers config; each family has its own attributes

MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")  # the last only up to where it starts to stretch
_ACTIVATIONS = {
    "gelu_python": "gelu",
    "swish": "silu",
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **{name: name for name in ["gelu", "gelu_10", "quick_gelu", "silu", "relu", "relu2", "relu6", "hardswish"]},
    **{name: name for name in ["laplace", "linear", "mish", "sigmoid", "sqrtsoftplus", "tanh"]},
}


class Unsupported(ShardwiseError):
    """A setting that the decoder lacks, so that the model runs on transformers' code."""

    def __init__(self, setting: str) -> None:
        super().__init__(f"The optimized implementation lacks {setting}.")
        self.setting = setting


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
    if name not in ACT2CLS:
        raise ShardwiseError(f"The config names the unknown activation function {name!r}.")
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation function {name!r}")
    return ActivationSpec(Activation(_ACTIVATIONS[name]))


def mlp(
    module: str, inner: int, function: str | ActivationSpec, bias: bool = False, parts: Sequence[str] = MLP_PARTS
) -> MlpSpec:
    """`parts` are the names of its gate, if it has one, and of its up and down projections."""
    *gate, up, down = (linear(f"{module}.{part}", bias) for part in parts)
    act = activation(f"{module}.act_fn", function) if isinstance(function, str) else function
    return MlpSpec(inner, act, up, down, *gate)


def plain_frequencies(base: float, dim: int) -> tuple[float, ...]:
    return tuple((1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)).tolist())


def rotary(config: Config, dim: int, layer_type: str | None = None, kinds: tuple[str, ...] = ROPE_TYPES) -> Rotary:
    """Rotary positions over the first `dim` dimensions of a head."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope["rope_type"]
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        raise ShardwiseError(f"The config names the unknown rope_type {kind!r}.")
    if kind not in kinds:
        raise Unsupported(f"the rope_type {kind!r}")
    if kind == "default":
        return Rotary(plain_frequencies(rope["rope_theta"], dim))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if len(frequencies) != (dim + 1) // 2:
        raise Unsupported("a partial_rotary_factor")
    scaled = Rotary(tuple(frequencies.tolist()), float(scale))
    if kind != "longrope":
        return scaled
    short_length = rope["original_max_position_embeddings"]
    long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=short_length + 1)
    return replace(scaled, long_frequencies=tuple(long_frequencies.tolist()), short_length=short_length)


def partial_rotary(config: Config) -> Rotary:
    """For the families that obey partial_rotary_factor."""
    return rotary(config, int(head_dim_of(config) * config.rope_parameters.get("partial_rotary_factor", 1.0)))


def rotary_context_limit(config: Config) -> int:
    """Scaled positions reach further than max_position_embeddings, where a config leaves that unscaled."""
    return int(config.max_position_embeddings if has_dynamic_rope(config) else scaled_length(config))


def has_dynamic_rope(config: Config) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    return any(isinstance(each, dict) and each.get("rope_type") == "dynamic" for each in (rope, *rope.values()))


def scaled_length(config: Config) -> int:
    rope, stated = config.rope_parameters, config.max_position_embeddings
    trained = rope.get("original_max_position_embeddings") or stated
    return int(max(stated, trained * (rope.get("factor") or 1)))


def windows_by_layer_type(config: Config) -> list[int | None]:
    windows = {"full_attention": None}
    if config.sliding_window is not None:
        windows["sliding_attention"] = config.sliding_window
    for kind in config.layer_types:
        if kind == "sliding_attention" and kind not in windows:
            raise ShardwiseError(f"layer_types has {kind!r}, but the config has no sliding_window.")
        if kind not in windows:
            raise Unsupported(f"the layer type {kind!r}")
    return [windows[kind] for kind in config.layer_types]


def head_dim_of(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
