"""A GGUF file's tensors under transformers' names, with the converter's changes undone."""

import re
from collections.abc import Iterator

from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.tensors import PLAIN_TYPES, LessOne, TensorInfo, listed
from shardwise.errors import warn
from shardwise.quantization.methods.gguf import KEPT_TYPES
from shardwise.quantization.methods.stored_module import Settings
from shardwise.tensors.sources import Catalog, ListedTensor
from shardwise.tensors.views import ListedView, Transposed

# The config accounts for these.
ROTARY_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

# In names, L stands for a layer's own name, and # for an expert's number.
_LLAMA = {
    "L": "model.layers",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "attn_norm": "L.input_layernorm",
    **{f"attn_{part}": f"L.self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"L.self_attn.{part}_norm" for part in "qk"},
    "attn_output": "L.self_attn.o_proj",
    "ffn_norm": "L.post_attention_layernorm",
    **{f"ffn_{part}": f"L.mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "L.mlp.gate",
    **{f"ffn_{part}_exps": f"L.mlp.experts.#.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "L.post_attention_layernorm",
    "ffn_norm": "L.pre_feedforward_layernorm",
    "post_ffw_norm": "L.post_feedforward_layernorm",
}
_NEOX = _LLAMA | {
    "L": "gpt_neox.layers",
    "token_embd": "gpt_neox.embed_in",
    "output_norm": "gpt_neox.final_layer_norm",
    "attn_qkv": "L.attention.query_key_value",
    "attn_output": "L.attention.dense",
    "ffn_up": "L.mlp.dense_h_to_4h",
    "ffn_down": "L.mlp.dense_4h_to_h",
}
_NAMES = {
    "mixtral": _LLAMA
    | {"ffn_gate_inp": "L.block_sparse_moe.gate"}
    | {f"ffn_{part}_exps": f"L.block_sparse_moe.experts.#.w{n}" for n, part in enumerate(["gate", "down", "up"], 1)},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": _LLAMA | {"ffn_up": "L.mlp.gate_up_proj"},
    "gpt_neox": _NEOX,
    "bloom": _NEOX
    | {
        "L": "transformer.h",
        "token_embd": "transformer.word_embeddings",
        "token_embd_norm": "transformer.word_embeddings_layernorm",
        "output_norm": "transformer.ln_f",
        "attn_qkv": "L.self_attention.query_key_value",
        "attn_output": "L.self_attention.dense",
    },
    "gpt2": {
        "L": "transformer.h",
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "attn_norm": "L.ln_1",
        "attn_qkv": "L.attn.c_attn",
        "attn_output": "L.attn.c_proj",
        "ffn_norm": "L.ln_2",
        "ffn_up": "L.mlp.c_fc",
        "ffn_down": "L.mlp.c_proj",
    },
}


def read_weights(file: GgufFile, settings: Settings) -> Catalog:
    """Tensors that have no name in the family keep their own, and so are refused as having no place."""
    catalog = {
        ours: _restored(settings, name, role, entry)
        for name, stored in file.entries.items()
        if name not in ROTARY_TABLES
        for ours, role, entry in _renamed(settings["model_type"], name, stored)
    }
    if rounded := {entry.type for entry in file.entries.values()} - {*PLAIN_TYPES, *KEPT_TYPES}:
        warn(
            f"The {', '.join(sorted(rounded))} tensors of {file.path.name} become int8, which changes their values "
            "slightly and takes more memory. Q8_0 and Q4_0 are held as they are."
        )
    return catalog


def _renamed(family: str, name: str, entry: TensorInfo) -> Iterator[tuple[str, str, TensorInfo]]:
    names = _NAMES.get(family, _LLAMA) | {"output": "lm_head"}
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?([a-z_]+)\.(weight|bias)", name)
    if not found or found[2] not in names or names[found[2]].startswith("L.") != bool(found[1]):
        yield name, "", entry
        return
    layer, role, part = found.groups()
    ours = f"{names[role]}.{part}".replace("L.", f"{names['L']}.{layer}.")
    if "#" in ours and len(entry.shape) == 3:
        yield from ((ours.replace("#", str(index)), role, entry.expert(index)) for index in range(entry.shape[0]))
    else:
        yield ours, role, entry


def _restored(settings: Settings, name: str, role: str, entry: TensorInfo) -> ListedTensor:
    family, heads = settings["model_type"], settings["num_attention_heads"]
    if family in ("llama", "mistral", "mixtral") and role in ("attn_q", "attn_k"):  # rotary pairs were made neighbours
        return listed(name, entry, reorder=(2, settings["head_dim"] // 2, 1))
    if family in ("gpt_neox", "bloom") and role == "attn_qkv":  # all the queries were put first
        return listed(name, entry, reorder=(heads, 3, settings["hidden_size"] // heads))
    tensor = listed(name, entry)
    if family.startswith("gemma") and role.endswith("norm"):
        return ListedView(LessOne(tensor), entry.path, "float32")
    if family == "gpt2" and name.startswith("blk.") and len(entry.shape) == 2 and entry.type in PLAIN_TYPES:
        return ListedView(Transposed(tensor, 0, 1), entry.path, tensor.dtype)
    return tensor
