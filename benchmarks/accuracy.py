"""The mean KL divergence from float32 of each quantized SmolLM2-135M, on the prose of Python's reference manual."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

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
    folder = models.folder("135M", workspace)
    paragraphs = [
        each for text in topics.values() for each in text.split("\n\n") if re.fullmatch(r"\w[^>=|]{200,}", each)
    ]
    prose = "\n\n".join(" ".join(each.split()) for each in list(dict.fromkeys(paragraphs))[::8])
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(prose)[: PASSAGES * TOKENS]).view(PASSAGES, TOKENS)
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits.log_softmax(-1)

    def report(what, logits):
        print(f"KL of {what}: {(exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean():.4f}", flush=True)

    for options in SETTINGS:
        with sw.LLM(folder, tp=2, **options) as llm:
            report(options, torch.stack([llm.logits(each) for each in ids.tolist()]))
    for kind in ("q8_0", "q4_0"):
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            command = [peers / "bin/python", "-c", IN_LLAMA_CPP, models.gguf("135M", kind, workspace, peers), file.name]
            subprocess.run(command, input=json.dumps(ids.tolist()), text=True, check=True, cwd=Path(__file__).parent)
            report(f"llama.cpp {kind}", torch.from_numpy(np.load(file.name)))
