"""Adapters with random values, saved and loaded by PEFT."""

import copy

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.models import PROMPT, logits_of

USUAL = {"r": 16, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj", "o_proj", "down_proj"]}
TIED = {"tie_word_embeddings": True}


def perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def trained(base, folder, config=None, saving=None, **settings):
    """Saves the adapter, and returns the model that PEFT makes of the saved files."""
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config) or peft.LoraConfig(**USUAL | settings))
    perturbed(model).save_pretrained(folder, **saving or {})
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()
    assert (logits_of(model, PROMPT) - logits_of(base, PROMPT)).abs().max() > 0.01
    return model


def other_family(family="olmo", auto_class=AutoModelForCausalLM, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=101, initializer_range=0.1, **sizes | TIED | changes)
    return perturbed(auto_class.from_config(config, experts_implementation="eager"))
