"""Checkpoints with a multi-token prediction layer."""

import torch
from safetensors.torch import load_file, save_file

from support.models import saved, tiny

QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK = ("{}enorm", "{}hnorm", "{}eh_proj", "{}shared_head.norm")
NEMOTRON = ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm")
ONE_LAYER = {"num_hidden_layers": 1}
LAYOUTS = {
    "glm4_moe": (DEEPSEEK, ONE_LAYER | {"first_k_dense_replace": 0}),
    "deepseek_v3": (DEEPSEEK, ONE_LAYER | {"first_k_dense_replace": 0}),
    "qwen3_5_text": (QWEN, ONE_LAYER | {"layer_types": ["full_attention"]}),
    "qwen3_next": (QWEN, ONE_LAYER | {"layer_types": ["full_attention"]}),
    "nemotron_h": (NEMOTRON, {"layers_block_type": ["full_attention", "moe"]}),
}


def add_mtp(family, folder, **settings):
    """Returns the model, and a function from its features and the next tokens to the layer's features."""
    modules, changes = LAYOUTS[family]
    model = tiny(family, **settings).requires_grad_(False)
    layer = tiny(family, seed=1, **settings | changes).requires_grad_(False)
    prefix = f"model.layers.{model.config.num_hidden_layers}." if modules is DEEPSEEK else "mtp.layers.0."
    names, hidden = [f"{each.format(prefix)}.weight" for each in modules], model.config.hidden_size
    generator = torch.Generator().manual_seed(2)
    own = [
        *(1 + 0.1 * torch.randn(2, hidden, generator=generator)),
        0.1 * torch.randn(hidden, 2 * hidden, generator=generator),
    ]
    tensors = load_file(saved(model, folder) / "model.safetensors")
    tensors |= {name: each.clone() for name, each in zip(names, own, strict=False)}
    for name, tensor in load_file(saved(layer, folder / "layer") / "model.safetensors").items():
        if ".layers." in name:
            rest = name.partition(".layers.")[2]
            tensors[prefix + rest[2:] if modules is DEEPSEEK else f"mtp.layers.{rest}"] = tensor
        elif "norm" in name:
            tensors[names[-1]] = tensor
        elif modules is DEEPSEEK:
            tensors[prefix + ("shared_head.head.weight" if "head" in name else "embed_tokens.weight")] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    epsilon = model.config.layer_norm_epsilon if modules is NEMOTRON else model.config.rms_norm_eps

    def predict(features, tokens):
        embedded = model.get_input_embeddings()(torch.tensor(tokens))
        normed = [
            torch.rms_norm(x, [hidden], weight + (modules is QWEN), epsilon)
            for x, weight in zip((embedded, features), own, strict=False)
        ]
        return layer.base_model(inputs_embeds=(torch.cat(normed, -1) @ own[2].T)[None], use_cache=False)[0][0]

    return model, predict
