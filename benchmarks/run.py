"""Measures shardwise beside its peers, on the cores that this process may use. See docs/performance.md."""

import argparse
import contextlib
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import models
from engines import PREFILLED, THREADS
from pairs import interleave, measurer, report
from safetensors import safe_open
from transformers.utils.logging import disable_progress_bar

import shardwise as sw
from shardwise import native
from shardwise.ranks import system

HERE = Path(__file__).parent
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
FIRST_TOKEN = {
    "shardwise": "import shardwise as sw\nllm = sw.LLM({model!r}, tp=2)\nprint(llm.generate('Hello', max_tokens=1))",
    "transformers": (
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n"
        "tokenizer, model = AutoTokenizer.from_pretrained({model!r}), AutoModelForCausalLM.from_pretrained({model!r})\n"
        "print(tokenizer.decode(model.generate(**tokenizer('Hello', return_tensors='pt'), max_new_tokens=1)[0]))"
    ),
}


def limit():
    program = ARGUMENTS.workspace / "limits"
    subprocess.run(["c++", "-O2", "-march=native", "-pthread", HERE / "limits.cpp", "-o", program], check=True)
    return measurer([program, str(THREADS)])


def engine(kind, model, **options):
    python = ARGUMENTS.peers / "bin/python" if kind == "llama_cpp" else sys.executable
    return measurer([python, HERE / "engines.py", kind, model, json.dumps(options)])


def fastest(variants, job):
    """The peer's best settings for this job."""
    speeds = {}
    for name, start in variants.items():
        with start() as measure:
            speeds[name] = max(measure(job) for _ in range(2 if job == "prefill" else 3))
    print(f"  tried for {job}: " + ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items()), flush=True)
    best = max(speeds, key=speeds.get)
    return {best: variants[best]}


def speed(name):
    folder = models.folder(name, ARGUMENTS.workspace)
    transformers = {
        f"transformers {dtype}": partial(engine, "transformers", folder, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    }
    llama_cpp = {
        f"llama.cpp {kind}{' flash' * flash}": partial(
            engine, "llama_cpp", models.gguf(name, kind, ARGUMENTS.workspace, ARGUMENTS.peers), flash_attn=flash
        )
        for kind in ("bf16", "f16")
        for flash in (False, True)
    }
    with safe_open(folder / "model.safetensors", "pt") as file:
        sizes = {key: math.prod(file.get_slice(key).get_shape()) for key in list(file.keys())}
    for job in ARGUMENTS.jobs:
        starts = {f"tp={tp}": partial(engine, "shardwise", folder, tp=tp) for tp in (2, 1)} | fastest(llama_cpp, job)
        if job == "decode":
            starts |= fastest(transformers, job)
        elif "avx512_bf16" in native.module().instruction_sets():
            starts["avx512_bf16"] = partial(engine, "shardwise", folder, tp=2, isa="avx512_bf16")
        starts["limit"] = limit
        with contextlib.ExitStack() as stack:
            measures = {label: partial(stack.enter_context(start()), job) for label, start in starts.items()}
            for measure in measures.values():
                measure()
            samples = interleave(measures, ARGUMENTS.pairs)
        ours, limits, rounded = samples.pop("tp=2"), samples.pop("limit"), samples.pop("avx512_bf16", None)
        for label, theirs in samples.items():
            report(f"{name} {job}, tp=2 over {label}", ours, theirs, "tokens/s")
            if rounded and "llama" in label:
                report("  with SHARDWISE_ISA=avx512_bf16", rounded, theirs, "tokens/s")
        if job == "decode":
            report("  over the memory read limit", [2e-9 * sum(sizes.values()) * each for each in ours], limits, "GB/s")
        else:
            # The last layer's output projection and MLP run for the last token only.
            last = max(int(match[1]) for key in sizes if (match := re.search(r"layers\.(\d+)", key)))
            used = sum(n for key, n in sizes.items() if re.search(rf"layers\.(?!{last}\.(mlp|self_attn\.o))", key))
            report("  over the fp32 limit, linears only", [2e-9 * used * each for each in ours], limits, "GFLOP/s")


def memory(name):
    def peaks(folder):
        with sw.LLM(folder, tp=2) as llm:
            llm.generate(random.choices(range(100), k=PREFILLED), max_tokens=16, ignore_eos=True)
            statuses = [Path(f"/proc/{rank.pid}/status").read_text() for rank in llm.ranks]
            return [1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]

    folder = models.folder(name, ARGUMENTS.workspace)
    extra = max(peaks(folder)) - min(peaks(models.folder("tiny", ARGUMENTS.workspace)))
    share = (folder / "model.safetensors").stat().st_size / 2
    print(f"{name} rank peak over half the weights: {extra / 1e6:.0f} / {share / 1e6:.0f} MB = {extra / share:.2f}x")


def start(name):
    def seconds(code):
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            elapsed = time.perf_counter() - started
            process.stdout.read()
        return elapsed

    model = str(models.folder(name, ARGUMENTS.workspace))
    samples = interleave(
        {label: partial(seconds, code.format(model=model)) for label, code in FIRST_TOKEN.items()}, ARGUMENTS.pairs
    )
    report(f"{name} start to first token, over transformers", *samples.values(), "s")


def queue(name):
    # The tiny model's steps cost next to nothing, so it shows the scheduler's share at its worst.
    with sw.LLM(models.folder(name, ARGUMENTS.workspace), tp=2) as llm:

        def microseconds(requests):
            prompts = [random.choices(range(100), k=2) for _ in range(requests)]
            started = time.perf_counter()
            llm.generate(prompts, max_tokens=4, ignore_eos=True)
            return (time.perf_counter() - started) / (4 * requests) * 1e6

        samples = interleave({count: partial(microseconds, count) for count in (1000, 100)}, ARGUMENTS.pairs)
    report(f"{name} time per token, 1000 requests over 100", *samples.values(), "us")


def one_core(name):
    allowed, folder = os.sched_getaffinity(0), models.folder(name, ARGUMENTS.workspace)
    os.sched_setaffinity(0, {min(allowed)})
    with engine("shardwise", folder, tp=2) as two, engine("shardwise", folder, tp=1) as one:
        samples = interleave({2: partial(two, "decode"), 1: partial(one, "decode")}, ARGUMENTS.pairs)
    os.sched_setaffinity(0, allowed)
    report(f"{name} decode on one core, tp=2 over tp=1", *samples.values(), "tokens/s")


def all_reduce():
    descriptor = system.create_shared_file(native.module().SharedGroup.bytes_needed(2))
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / Path(native.module().__file__).name).symlink_to(native.module().__file__)
        environment = os.environ | {"PYTHONPATH": scratch, "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # DeepSpeed names its memory after these
        environment["PATH"] = f"{ARGUMENTS.peers / 'bin'}:{os.environ['PATH']}"
        command = [ARGUMENTS.peers / "bin/python", HERE / "all_reduce.py"]
        shared = [str(descriptor), str(ARGUMENTS.pairs), f"{scratch}/store"]
        ranks = [
            subprocess.Popen([*command, rank, *shared], pass_fds=[descriptor], env=environment, stdout=subprocess.PIPE)
            for rank in "01"
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    for leftover in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_0_*"):
        leftover.unlink()
    timings = json.loads(outputs[0].splitlines()[-1])
    for peer in ("deepspeed", "gloo"):
        report(f"All-reduce of 8 KiB, {peer}'s time over ours", timings[peer], timings["shardwise"], "us")


if __name__ == "__main__":
    per_model = {each.__name__: each for each in (speed, memory, start, queue, one_core)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*per_model, "all_reduce"], default=[*per_model, "all_reduce"])
    parser.add_argument("--models", nargs="+", choices=["135M", "1B"], default=["135M", "1B"])
    parser.add_argument("--jobs", nargs="+", choices=["decode", "prefill"], default=["decode", "prefill"])
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers")
    ARGUMENTS = parser.parse_args()
    ARGUMENTS.workspace = ARGUMENTS.peers / "models"
    ARGUMENTS.workspace.mkdir(parents=True, exist_ok=True)
    os.environ |= QUIET
    disable_progress_bar()
    for benchmark in ARGUMENTS.only:
        if benchmark == "all_reduce":
            all_reduce()
            continue
        for model in ["tiny", "135M"] if benchmark == "queue" else ARGUMENTS.models:
            per_model[benchmark](model)
