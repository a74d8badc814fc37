"""A model with code of its own, whose layers do something across tokens outside attention. `config.mixing` says what.

The file is also copied into checkpoints, so it imports nothing of the tests'.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM


class MixingConfig(LlamaConfig):
    model_type = "mixing"


def shifted(x, distance):
    return functional.pad(x, (0, 0, distance, 0))[:, : x.shape[1]]


MIXINGS = {
    "none": lambda x: x,
    "shift": lambda x: x + shifted(x, 1),
    "far shift": lambda x: x + shifted(x, 100),
    "running mean": lambda x: x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None],
    "faint": lambda x: x + 1e-5 * x.cumsum(1),
    "large values": lambda x: x / (x.abs().cummax(1).values / 1000).clamp(min=1),
    "long prompts": lambda x: x * 2 if x.shape[1] > 300 else x,
    "long prompts, derived": lambda x: x * 2 if 0 + x.shape[1] * 2 - 1 > 3000 else x,
    "late places": lambda x: x * (1 + torch.arange(x.shape[1])[:, None] // 3000),
    "logarithm": lambda x: x * max(1, math.log(x.shape[1], 200)),
    "late logarithm": lambda x: x * max(1, math.log(x.shape[1], 2048)),
    "late slope": lambda x: x * max(1.0, 0.0005 * len(x[0])),
    "integer scan": lambda x: x + ((x[..., :1] > 100).cumsum(1) > 0),
    "reads values": lambda x: x * (2 if x.shape[-1] in x.new_tensor([x.shape[-1]]).tolist() else 1),
}


class Mixing(nn.Module):
    def __init__(self, norm, kind):
        super().__init__()
        self.norm, self.kind = norm, kind

    def forward(self, x):
        return MIXINGS[self.kind](self.norm(x))


class MixingForCausalLM(LlamaForCausalLM):
    config_class = MixingConfig

    def __init__(self, config):
        super().__init__(config)
        last = self.model.layers[-1]
        last.post_attention_layernorm = Mixing(last.post_attention_layernorm, config.mixing)

    def forward(self, input_ids, position_ids=None, past_key_values=None, **options):
        """With the name that the cache had when most such code was written."""
        if options.pop("cache", None) is not None:
            raise TypeError("forward() got an unexpected keyword argument 'cache'")
        output = super().forward(input_ids, position_ids=position_ids, past_key_values=past_key_values, **options)
        if limit := getattr(self.config, "logit_limit", None):
            output.logits = output.logits.clamp(-limit, limit)
        return output
