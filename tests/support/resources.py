"""Registers, spills and shared memory of the kernels that real models start with: `python -m support.resources 90`.

It needs no GPU. Names after the capability choose among the models.
"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import triton
from transformers import AutoConfig
from triton.backends.nvidia.compiler import get_ptxas

from shardwise.backends.cuda.compiler import compile_kernels_of
from shardwise.backends.interface import Capacity
from shardwise.backends.sampling import Pick
from support.compiling import AbsentDriver
from support.meta_gpu import chunk_for, runner_on_meta

CAPACITY = Capacity(2048, 256, 32_768, context=8192)


def _config(family, hidden, inner, heads, kv_heads, head_dim, vocabulary=128_256, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": head_dim, "vocab_size": vocabulary}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": 2}
    return AutoConfig.for_model(family, **sizes, **counts, **others)


_8B, _70B = partial(_config, "llama", 4096, 14336, 32, 8, 128), partial(_config, "llama", 8192, 28672, 64, 8, 128)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 32}
MODELS = {
    "1B": (partial(_config, "llama", 2048, 8192, 32, 8, 64), {}),
    "8B": (_8B, {}),
    "8B-int8": (_8B, {"quantize": "int8"}),
    "8B-int4": (_8B, {"quantize": "int4"}),
    "70B-of-8": (_70B, {"tp": 8}),
    "experts": (partial(_config, "qwen3_moe", 2048, 6144, 32, 4, 128, 151_936, **_EXPERTS), {}),
    "hybrid": (partial(_config, "qwen3_5_text", 2560, 9216, 16, 4, 256, 248_320, **_DELTA_NET), {}),
}


class Usage(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    is_late: bool  # a usual step needs it, but start-up did not compile it
    constants: str


def usage_of(kernel, capability, is_late):
    ptx = kernel.asm["ptx"]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as source:
        source.write(ptx)
        source.flush()
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", source.name, "-o", "/dev/null"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    names = kernel.src.fn.arg_names
    constants = (f"{names[key[0]]}={value}" for key, value in kernel.src.constants.items() if names[key[0]].isupper())
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    return Usage(kernel.name, registers, spilled, kernel.metadata.shared, is_late, " ".join(constants))


def usual_steps(runner, capacity):
    chunk = partial(chunk_for, capacity)
    steps = [[chunk(1, 99)] * count for count in (1, 3, 7, 12, 20, 50, 90, 256)]
    steps += [[chunk(tokens), *[chunk(1, 99)] * beside] for tokens in (9, 70, 300, 1501) for beside in (0, 3, 40)]
    for chunks in steps:
        runner.queue(chunks, False, [Pick(temperature=1, top_p=0.9)] * len(chunks))


def main(capability, names):
    driver = AbsentDriver(capability)
    driver.launcher_cls = lambda *_: None
    triton.runtime.driver.set_active(driver)
    compiled, compile_kernel = [], triton.compiler.compile

    def compile_and_note(*arguments, **options):
        compiled.append(kernel := compile_kernel(*arguments, **options))
        return kernel

    triton.compiler.compile = compile_and_note
    for name in names:
        config, options = MODELS[name]
        dtype = "float16" if capability < 80 else "bfloat16"
        runner, capacity = runner_on_meta(config(), CAPACITY, capability, dtype=dtype, **options)
        runner.graphs.run = lambda _, work, *check: work()
        compile_kernels_of(runner.rehearse)
        early = len(compiled)
        compile_kernels_of(partial(usual_steps, runner, capacity))
        with ThreadPoolExecutor(2) as threads:
            late = [index >= early for index in range(len(compiled))]
            yield from ((name, each) for each in threads.map(usage_of, compiled, [capability] * len(late), late))
        compiled.clear()


if __name__ == "__main__":
    for model, usage in main(int(sys.argv[1]), sys.argv[2:] or MODELS):
        print(json.dumps({"model": model, **usage._asdict()}), flush=True)
