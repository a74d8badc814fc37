"""Writing tiny models as GGUF files, laid out as llama.cpp's converter does it."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.models import saved

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "gpt_neox": "gptneox"}
_ARCHITECTURES |= {"mistral": "llama", "mixtral": "llama"}
_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "use_parallel_residual": "use_parallel_residual",
}


def write(path, metadata, tensors, **options):
    """`tensors` are float32 arrays, or pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(model, folder, type_of=lambda name: "F32"):
    """The metadata, the tensors, and the model holding the values that those stand for."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    keys, tensors = _positions(config)
    keys |= {key: value for key, name in _KEYS.items() if (value := getattr(config, name, None)) is not None}
    dense, stacks = (
        {name: each.clone() for name, each in load_file(saved(model, folder) / "model.safetensors").items()},
        {},
    )
    for name, weight in dense.items():
        before, _, after = name.partition(".experts.")
        number, _, part = after.partition(".")
        known = f"{before}.experts.{part}".replace("model.", "").replace("block_sparse_moe", "feed_forward")
        known = name if not after else known if architecture == "llama" else f"model.{known}"
        theirs = names.get_name(known.removeprefix("transformer." * (architecture == "bloom")), (".weight", ".bias"))
        view = weight.T if architecture == "gpt2" and weight.ndim == 2 and "blk" in theirs else weight
        stored_as = gguf.GGMLQuantizationType[type_of(theirs) if weight.ndim == 2 else "F32"]
        shift = architecture.startswith("gemma") and "norm" in name
        data = gguf.quantize(view.contiguous().numpy() + np.float32(shift), stored_as).copy()
        view.copy_(torch.from_numpy(gguf.dequantize(data, stored_as) - np.float32(shift)))
        if after:
            stacks.setdefault((theirs, stored_as), {})[int(number)] = data
        else:
            tensors[theirs] = _in_their_order(config, architecture, theirs, data), stored_as
    for (theirs, stored_as), experts in stacks.items():
        tensors[theirs] = np.stack([experts[number] for number in sorted(experts)]), stored_as
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = type(model).from_pretrained(None, config=config, state_dict=dense, **eager)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | {"general.architecture": architecture}, tensors, reference


def _in_their_order(config, architecture, name, data):
    heads = config.num_key_value_heads if "attn_k." in name else config.num_attention_heads
    if architecture == "llama" and ("attn_q." in name or "attn_k." in name):
        return data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    if architecture in ("gptneox", "bloom") and "attn_qkv" in name:
        return data.reshape(heads, 3, -1).swapaxes(0, 1).reshape(data.shape)
    return data


def _positions(config):
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return {"context_length": 64}, {}
    keys, tensors = {}, {}
    if "full_attention" in rope:
        keys["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width, kind = int(head_dim * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    keys |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": width}
    if config.model_type == "gpt_neox":
        keys["attention.layer_norm_epsilon"] = config.layer_norm_eps
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS[kind](config)[0]).numpy()
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1]
        tensors = {f"rope_factors_{each}.weight": np.float32(rope[f"{each}_factor"]) for each in ("long", "short")}
    return keys, tensors


def tokenizer_keys(tokenizer, **keys):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [3 if token in tokenizer.all_special_tokens else 6 if token.startswith("<0x") else 1 for token in tokens]
    keys = {"tokens": tokens, "token_type": kinds, "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True} | keys
    if keys["model"] == "gpt2":
        keys["merges"] = list(map(" ".join, model["merges"]))
    else:
        keys["scores"] = [-float(index) for index in range(len(tokens))]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": tokenizer.chat_template
    }
