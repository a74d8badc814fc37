"""The mean KL divergence from float32 of quantized real models, on the prose of Python's reference manual."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import models
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

PASSAGES, TOKENS = 6, 256
SETTINGS = [{"quantize": kind} for kind in (None, "int8", "int4", "fp8")] + [{"kv_dtype": k} for k in ("int8", "fp8")]
IN_LLAMA_CPP = """
import json, sys, numpy, engines
model = engines.LlamaCpp(sys.argv[1], flash_attn=False)
numpy.save(sys.argv[2], [model.logits([ids], 0, every=True).copy() for ids in json.load(sys.stdin)])
"""


def accuracy(workspace, peers):
    compare("135M", SETTINGS, ["q8_0", "q4_0", "q4_k_m"], workspace, peers)
    for name in ("360M", "gpt2"):
        compare(name, [{"quantize": "int4"}], ["q4_k_m"], workspace, peers)


def compare(name, settings, gguf_kinds, workspace, peers):
    folder = models.folder(name, workspace)
    paragraphs = [
        each for text in topics.values() for each in text.split("\n\n") if re.fullmatch(r"\w[^>=|]{200,}", each)
    ]
    prose = "\n\n".join(" ".join(each.split()) for each in list(dict.fromkeys(paragraphs))[::8])
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(prose)[: PASSAGES * TOKENS]).view(PASSAGES, TOKENS)
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits.log_softmax(-1)

    def report(what, logits, size):
        divergence = (exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean()
        print(f"{name}, KL of {what}: {divergence:.4f}, with {size / 1e6:.1f} MB of weights", flush=True)

    def ours(what, model, **options):
        with sw.LLM(model, tp=1, **options) as llm:
            report(what, torch.stack([llm.logits(each) for each in ids.tolist()]), llm.ranks[0].weight_bytes)

    for options in settings:
        ours(options, folder, **{"dtype": "bfloat16"} | options)
    for kind in gguf_kinds:
        path = models.gguf(name, kind, workspace, peers)
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            command = [peers / "bin/python", "-c", IN_LLAMA_CPP, path, file.name]
            subprocess.run(command, input=json.dumps(ids.tolist()), text=True, check=True, cwd=Path(__file__).parent)
            size = sum(each.n_bytes for each in gguf.GGUFReader(path).tensors)
            report(f"llama.cpp {kind}", torch.from_numpy(np.load(file.name)), size)
        if kind == "q4_k_m":
            ours("that file in shardwise", path)
