"""Writing tiny models as GGUF files, laid out as llama.cpp's converter does it."""

import copy
import json
import re
import zlib

import gguf
import numpy as np
import torch

from support.gguf_keys import architecture_of, keys_of
from support.quantized import random_gguf_blocks

# From the names of transformers' modules to those that the gguf package knows.
_RENAMES = {
    r"^model\.(?=.*(embeddings|norm_f|mixer|\d\.norm))": "backbone.",
    r"\.dt_bias$": ".dt_proj.bias",
    r"(mixer\.dt)_proj": r"\1",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
}
# Those that it does not know, by their endings.
_ROLES = {
    "(e_score_correction|expert)_bias": "exp_probs_b.bias",
    r"router\.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    r"(router|mlp\.gate)\.weight": "ffn_gate_inp.weight",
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


def converted(model, type_of=lambda name: "F32"):
    """The metadata, the tensors, and a copy of the model that holds the values that those stand for."""
    model = copy.deepcopy(model)
    config, architecture = model.config, architecture_of(model.config)
    keys, tensors = keys_of(config)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for theirs, places in _laid_out(config, name, torch.arange(weight.numel()).view(weight.shape)).items():
            values = weight.view(-1)[places]
            is_plain = places.ndim == 1 or places.shape[-1] % 32 or re.search("norm|gate_inp|bias", theirs)
            stored_as = gguf.GGMLQuantizationType["F32" if is_plain else type_of(theirs)]
            if name.endswith("A_log"):
                values = -values.exp()
            elif re.match("gemma[23]|qwen3(5|next)", architecture) and re.search(r"(?<!ssm_)norm\.", theirs):
                values = values + 1
            data = _encoded(values.contiguous().numpy(), stored_as)
            if not is_plain:
                weight.view(-1)[places] = torch.from_numpy(gguf.dequantize(data, stored_as))
            tensors[theirs] = data, stored_as
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | {"general.architecture": architecture}, tensors, model


def _encoded(values, kind):
    """The gguf package cannot round to the other types, so their blocks are random, with values of the same size."""
    if not re.search("_K|IQ", kind.name):
        return gguf.quantize(values, kind)
    rows, generator = values.reshape(-1, values.shape[-1]), np.random.default_rng(zlib.crc32(values))
    return random_gguf_blocks(generator, kind.name, rows.shape, values.std()).reshape(*values.shape[:-1], -1)


def _laid_out(config, name, places):
    """The file's tensors that one of the model's becomes, as places in it."""
    family, block = config.model_type, "blk.{}.".format(*re.findall(r"\.(\d+)\.", name) or [None])
    if found := re.search(r"experts\.(gate_up|up|down)_proj(_bias)?$", name):
        if family in ("gpt_oss", "llama4_text") and not found[2]:
            places = places.mT
        parts = {found[1]: places}
        if found[1] == "gate_up" and family != "gemma4_text":
            halves = (places[:, ::2], places[:, 1::2]) if family == "gpt_oss" else places.chunk(2, 1)
            parts = dict(zip(("gate", "up"), halves, strict=True))
        return {f"{block}ffn_{part}_exps.{'bias' if found[2] else 'weight'}": each for part, each in parts.items()}
    if "shared_mlp" in name:
        parts, ending = ("gate", "up") if "input" in name else ("down",), "_shexp" * bool(config.num_local_experts)
        return {f"{block}ffn_{a}{ending}.weight": b for a, b in zip(parts, places.chunk(len(parts)), strict=True)}
    if "kv_b_proj" in name:
        heads = places.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return {f"{block}attn_k_b.weight": keys.mT, f"{block}attn_v_b.weight": values}
    if "in_proj_qkvz" in name:
        heads, key_dim = places.unflatten(0, (config.linear_num_key_heads, -1)), config.linear_key_head_dim
        parts = heads.split([key_dim] * 2 + [heads.shape[1] // 2 - key_dim] * 2, 1)
        *qkv, gate = (each.flatten(0, 1) for each in parts)
        return {f"{block}attn_qkv.weight": torch.cat(qkv), f"{block}attn_gate.weight": gate}
    roles = [block + role for ending, role in _ROLES.items() if re.search(f"{ending}$", name)]
    theirs = roles[0] if roles else _their_name(config, name)
    return {theirs: _in_their_order(config, theirs.removeprefix(block), places)}


def _their_name(config, name):
    architecture = architecture_of(config)
    kinds = {each: kind for kind, each in gguf.MODEL_ARCH_NAMES.items()}
    kind = kinds[architecture.replace("deepseek32", "glm-dsa")]  # which has the same tensors, and is known for longer
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    name = name.removeprefix("transformer." * (architecture == "bloom"))
    return gguf.get_tensor_name_map(kind, config.num_hidden_layers).get_name(name, (".weight", ".bias"))


def _in_their_order(config, role, places):
    architecture, module = architecture_of(config), role.partition(".")[0]
    if architecture == "gpt2" and places.ndim == 2 and role.startswith(("attn", "ffn")):
        return places.T
    if re.match("llama$|mistral|granite|nemotron", architecture) and module in ("attn_q", "attn_k"):
        heads = config.num_key_value_heads if module == "attn_k" else config.num_attention_heads
        return places.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gptneox", "bloom") and module == "attn_qkv":
        return places.unflatten(0, (config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    if places.ndim == 3 or module == "ffn_gate_inp_shexp":
        places = places.squeeze()
    if architecture.startswith("qwen35"):
        return _with_values_tiled(config, module, places)
    if re.match("granite|nemotron", architecture) and module in ("ssm_a", "ssm_d", "ssm_norm"):
        groups = getattr(config, "n_groups", None) or config.mamba_n_groups
        return places.view(groups, -1) if module == "ssm_norm" else places[:, None]
    return places


def _with_values_tiled(config, module, places):
    def tiled(rows):
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    if module in ("attn_qkv", "ssm_conv1d"):
        start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([places[:start], tiled(places[start:])])
    if module in ("attn_gate", "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return tiled(places)
    return tiled(places.T).T if module == "ssm_out" else places


def fused(tensors, name, *parts):
    """With the rows of these tensors of each layer in one, as the converter's options make them."""
    tensors = dict(tensors)
    for first in [each for each in tensors if each.partition(".")[2].partition(".")[2].startswith(f"{parts[0]}.")]:
        arrays, [kind, *_] = zip(*(tensors.pop(first.replace(parts[0], part)) for part in parts), strict=True)
        tensors[first.replace(parts[0], name)] = np.concatenate(arrays, max(arrays[0].ndim - 2, 0)), kind
    return tensors


def tokenizer_keys(tokenizer, **keys):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [3 if token in tokenizer.all_special_tokens else 6 if token.startswith("<0x") else 1 for token in tokens]
    keys = {"tokens": tokens, "token_type": kinds, "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True} | keys
    if keys["model"] != "llama":
        keys["merges"] = list(map(" ".join, model["merges"]))
    else:
        keys["scores"] = [-float(index) for index in range(len(tokens))]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": tokenizer.chat_template
    }
