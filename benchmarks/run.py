"""Measures shardwise beside its peers, on the cores that this process may use. See docs/performance.md."""

import contextlib
import json
import math
import os
import random
import re
import subprocess
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import models
from accuracy import accuracy
from engines import JOBS
from flags import parse_with_workspace, parser_for
from measurers import HERE, fastest, start_engine, start_limits
from pairs import interleave, report
from safetensors import safe_open
from transformers.utils.logging import disable_progress_bar

import shardwise as sw
from shardwise import native, system

GGUF_KINDS = {"16": ["bf16", "f16"], "int8": ["q8_0"], "int4": ["q4_0"]}


def engine(kind, model, **options):
    return start_engine(ARGUMENTS.peers, kind, model, **options)


def start_fastest(stack, variants, job):
    return fastest({name: stack.enter_context(start()) for name, start in variants.items()}, job)


def speed(name):
    for width in ARGUMENTS.widths:
        with contextlib.ExitStack() as stack:
            folder, quantize = models.folder(name, ARGUMENTS.workspace), None if width == "16" else width
            ours = {"tp=2": stack.enter_context(engine("shardwise", folder, tp=2, quantize=quantize))}
            ours["limit"] = stack.enter_context(start_limits(ARGUMENTS.workspace))
            for job in ARGUMENTS.jobs:
                with contextlib.ExitStack() as peers:
                    compare(name, width, job, ours | peers_for(peers, name, width, job))


def peers_for(stack, name, width, job):
    folder, places = models.folder(name, ARGUMENTS.workspace), (ARGUMENTS.workspace, ARGUMENTS.peers)
    llama_cpp = {
        f"llama.cpp {kind}{' flash' * flash}": partial(
            engine, "LlamaCpp", models.gguf(name, kind, *places), flash_attn=flash, sequences=JOBS[job].sequences
        )
        for kind in GGUF_KINDS[width]
        for flash in (False, True)
    }
    peers = start_fastest(stack, llama_cpp, job)
    if (width, job) == ("16", "decode") and not ARGUMENTS.no_transformers:
        dtypes = ("float32", "bfloat16")
        variants = {f"transformers {each}": partial(engine, "transformers", folder, dtype=each) for each in dtypes}
        peers |= start_fastest(stack, variants, job) | {"tp=1": stack.enter_context(engine("shardwise", folder, tp=1))}
    if (width, job) == ("int8", "prefill"):
        peers["CTranslate2 int8"] = stack.enter_context(engine("ctranslate2", models.ctranslate2(name, *places)))
    return peers


def compare(name, width, job, running):
    measures = {label: partial(measure, job) for label, measure in running.items()}
    for label in measures:
        if "llama" not in label:  # which has run already
            measures[label]()
    samples = interleave(measures, ARGUMENTS.pairs)
    ours, limits = samples.pop("tp=2"), samples.pop("limit")
    for label, theirs in samples.items():
        report(f"{name} {width} {job}, tp=2 over {label}", ours, theirs, "tokens/s")
    folder = models.folder(name, ARGUMENTS.workspace)
    with safe_open(folder / "model.safetensors", "pt") as file:
        sizes = {key: math.prod(file.get_slice(key).get_shape()) for key in list(file.keys())}
    if job == "prefill":
        # The last layer's output projection and MLP run for the last token only.
        last = max(int(match[1]) for key in sizes if (match := re.search(r"layers\.(\d+)", key)))
        used = sum(n for key, n in sizes.items() if re.search(rf"layers\.(?!{last}\.(mlp|self_attn\.o))", key))
        report("  over the fp32 limit, linears only", [2e-9 * used * each for each in ours], limits, "GFLOP/s")
        return
    read = 2 * sum(sizes.values()) if width == "16" else weight_bytes(name, width)  # the head is the embedding table
    cached = sum(n for key, n in sizes.items() if "k_proj" in key) // sizes["model.norm.weight"]  # keys of one token
    per_token = read / JOBS[job].sequences + 4 * cached * JOBS[job].context
    report("  over the memory read limit", [1e-9 * per_token * each for each in ours], limits, "GB/s")


@cache
def weight_bytes(name, kind):
    with sw.LLM(models.folder(name, ARGUMENTS.workspace), tp=2, quantize=kind) as llm:
        return sum(each.weight_bytes for each in llm.ranks)


def held(name):
    weights = (models.folder(name, ARGUMENTS.workspace) / "model.safetensors").stat().st_size / 2
    for kind in ("int8", "int4"):
        print(f"{name} {kind} bytes per weight: {weight_bytes(name, kind) / weights:.3f}")


def memory(name):
    def peaks(folder):
        with sw.LLM(folder, tp=2) as llm:
            llm.generate(random.choices(range(100), k=512), max_tokens=16, ignore_eos=True)
            statuses = [Path(f"/proc/{rank.pid}/status").read_text() for rank in llm.ranks]
            return [1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses]

    folder = models.folder(name, ARGUMENTS.workspace)
    extra = max(peaks(folder)) - min(peaks(models.folder("tiny", ARGUMENTS.workspace)))
    share = (folder / "model.safetensors").stat().st_size / 2
    print(f"{name} rank peak over half the weights: {extra / 1e6:.0f} / {share / 1e6:.0f} MB = {extra / share:.2f}x")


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
    per_model = {each.__name__: each for each in (speed, held, memory, queue, one_core)}
    once = {"all_reduce": all_reduce, "accuracy": lambda: accuracy(ARGUMENTS.workspace, ARGUMENTS.peers)}
    parts = {"only": [*per_model, *once], "models": ["135M", "1B"], "jobs": list(JOBS), "widths": list(GGUF_KINDS)}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--no-transformers", action="store_true", help="Leave out that peer, and one rank.")
    ARGUMENTS = parse_with_workspace(parser)
    os.environ |= {"SHARDWISE_CACHE_GB": "0"}  # or ranks would write the cache while others are timed
    disable_progress_bar()
    for benchmark in ARGUMENTS.only:
        if benchmark in once:
            once[benchmark]()
            continue
        for model in ["tiny", "135M"] if benchmark == "queue" else ARGUMENTS.models:
            per_model[benchmark](model)
