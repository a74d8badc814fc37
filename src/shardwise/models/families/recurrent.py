"""The recurrent mixers, under the tensor names that all families give them."""

import math
from collections.abc import Sequence

from shardwise.backends.interface import Activation
from shardwise.models.families.common import Config, Unsupported, activation, linear, rms_norm
from shardwise.models.layers.convolution import ConvolutionSpec
from shardwise.models.layers.delta_net import DeltaNetSpec
from shardwise.models.layers.mamba import MambaSpec

_LARGEST_STEP = 3e38  # in float32. Some configs spell infinity as 1e308.


def is_recurrent(layer_type: str) -> bool:
    """Rather than attention. Older versions of transformers keep the spellings of the published configs."""
    if layer_type not in ("linear_attention", "mamba", "full_attention", "attention"):
        raise Unsupported(f"the layer type {layer_type!r}")
    return layer_type in ("linear_attention", "mamba")


def delta_net(config: Config, module: str, is_interleaved: bool) -> DeltaNetSpec:
    heads, groups = config.linear_num_value_heads, config.linear_num_key_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    channels, function = 2 * groups * key_dim + heads * value_dim, _fixed_activation(config.hidden_act)
    qkvz, ba = (["qkvz"], ["ba"]) if is_interleaved else (["qkv", "z"], ["b", "a"])
    return DeltaNetSpec(
        heads=heads,
        groups=groups,
        key_dim=key_dim,
        value_dim=value_dim,
        qkvz=tuple(linear(f"{module}.in_proj_{part}") for part in qkvz),
        ba=tuple(linear(f"{module}.in_proj_{part}") for part in ba),
        convolution=ConvolutionSpec(f"{module}.conv1d.weight", None, channels, config.linear_conv_kernel_dim, function),
        log_rates=f"{module}.A_log",
        step_biases=f"{module}.dt_bias",
        norm=rms_norm(f"{module}.norm", config.rms_norm_eps),
        output=linear(f"{module}.out_proj"),
    )


def mamba(
    module: str,
    *,
    heads: int,
    head_dim: int,
    groups: int,
    state_size: int,
    taps: int,
    function: str,
    epsilon: float,
    bias: bool,
    convolution_bias: bool,
    step_limits: Sequence[float] | None,
) -> MambaSpec:
    """Every time step is limited, as in training. transformers leaves that out when it decodes one token."""
    least, most = step_limits or (0, math.inf)
    conv1d, channels = linear(f"{module}.conv1d", convolution_bias), heads * head_dim + 2 * groups * state_size
    return MambaSpec(
        heads=heads,
        groups=groups,
        key_dim=state_size,
        value_dim=head_dim,
        input=linear(f"{module}.in_proj", bias),
        convolution=ConvolutionSpec(conv1d.weight, conv1d.bias, channels, taps, _fixed_activation(function)),
        log_rates=f"{module}.A_log",
        step_biases=f"{module}.dt_bias",
        step_limits=(float(least), float(most) if most < _LARGEST_STEP else math.inf),
        skips=f"{module}.D",
        norm=rms_norm(f"{module}.norm", epsilon),
        output=linear(f"{module}.out_proj", bias),
    )


def _fixed_activation(name: str) -> Activation:
    if (spec := activation("", name)).learned:
        raise Unsupported(f"the activation function {name!r} after a convolution")
    return spec.fixed
