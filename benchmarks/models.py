"""The benchmark's models, as folders and in the peers' formats."""

import subprocess
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = {"135M": SMOLLM, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
SHAPES = {
    # Llama-3.2-1B's
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    | {"num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 131_072, "rope_theta": 500_000.0},
    # Llama-3.1-8B's proportions, with an eighth of each width
    "narrow-8B": {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 32, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "vocab_size": 16_032, "tie_word_embeddings": False},
    "tiny": {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"num_key_value_heads": 2, "vocab_size": 128},
}
QUANTIZE = """
import sys, llama_cpp as api
settings = api.llama_model_quantize_default_params()
settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{sys.argv[3].upper()}")
sys.exit(api.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), settings))
"""


def folder(name, workspace):
    if name in REAL:
        return Path(snapshot_download(REAL[name], allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    path = workspace / name
    if not path.exists() and name == "gpt2":  # without the causal masks, which the converter to GGUF rejects
        for kind in (AutoModelForCausalLM, AutoTokenizer):
            kind.from_pretrained(name).save_pretrained(path)
    if not path.exists():
        torch.manual_seed(0)
        config = LlamaConfig(**{"tie_word_embeddings": True} | SHAPES[name])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
        if name != "tiny":  # the converter to GGUF needs a tokenizer, and so does a realistic start
            AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(path)
    return path


def gguf(name, kind, workspace, peers):
    path = workspace / f"{name}-{kind}.gguf"
    if not path.exists():
        if kind not in ("bf16", "f16", "q8_0"):
            arguments = ["-c", QUANTIZE, gguf(name, "f16" if name == "gpt2" else "bf16", workspace, peers), path, kind]
        else:
            converter = peers / "llama-cpp-python/vendor/llama.cpp/convert_hf_to_gguf.py"
            arguments = [converter, folder(name, workspace), "--outtype", kind, "--outfile", path]
        subprocess.run([peers / "bin/python", *arguments], check=True, stderr=subprocess.DEVNULL)
    return path


def ctranslate2(name, workspace, peers):
    path = workspace / f"{name}-ctranslate2"
    if not path.exists():
        arguments = ["--model", folder(name, workspace), "--quantization", "int8", "--output_dir", path]
        subprocess.run([peers / "bin/ct2-transformers-converter", *arguments], check=True, stderr=subprocess.DEVNULL)
    return path
