"""The peak memory of each rank under `shardwise finetune --quantize int4`, on the shape of Llama 3 8B.

    python benchmarks/qlora.py [--layers 32] [--tokens 512] [other flags of finetune]

The checkpoint has random bfloat16 weights. Its layers share their storage in the file, which therefore takes 1.5 GB.
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

SIZES = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}


def write_model(folder, layers):
    config = transformers.LlamaConfig(
        **SIZES, num_hidden_layers=layers, vocab_size=128_256, max_position_embeddings=8192, dtype="bfloat16"
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    pool = (0.02 * torch.randn(10_000_019)).bfloat16()
    values = {shape: pool.repeat(shape.numel() // len(pool) + 1)[: shape.numel()] for shape in set(shapes.values())}
    weights = {
        name: values[shape].view(shape) if len(shape) > 1 else torch.ones(shape) for name, shape in shapes.items()
    }
    torch.save(weights, folder / "pytorch_model.bin")


def write_data(path, tokens):
    """Every line is longer than `tokens`."""
    lines = (" ".join(str(random.randrange(100)) for _ in range(tokens)) for _ in range(16))
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))


def peaks_of(command):
    """Linux's high-water mark of resident memory, in bytes, for the command's process and then its children."""
    process, peaks = subprocess.Popen(command), {}
    while process.poll() is None:
        with contextlib.suppress(OSError):  # a process has just ended
            listings = Path(f"/proc/{process.pid}/task").glob("*/children")
            for pid in [str(process.pid), *(pid for each in listings for pid in each.read_text().split())]:
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    peaks[pid] = 1024 * int(found[1])
        time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return list(peaks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512)
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, data, output = (Path(scratch, name) for name in ("model", "data.jsonl", "adapter"))
        write_model(model, given.layers)
        write_data(data, given.tokens)
        command = [sys.executable, "-m", "shardwise", "finetune", model, data, "--output", output]
        command += ["--quantize", "int4", "--tp", "2", "--max-length", str(given.tokens)]
        # The second step has the optimizer's state, and a checkpoint is saved before it.
        caller, *ranks = peaks_of([*command, "--batch-size", "1", "--steps", "2", "--save-steps", "1", *flags])
    print(f"Peak GB of the command: {caller / 1e9:.2f}")
    print("Peak GB of each rank:", ", ".join(f"{each / 1e9:.2f}" for each in ranks if each > 1e8))


if __name__ == "__main__":
    main()
