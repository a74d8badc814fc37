"""Sets the estimates of `shardwise plan` beside measurements, on two cores. See docs/performance.md.

The planner is told only what limits.cpp and a bare all-reduce measure, in the same rounds. A device is one core.
"""

import argparse
import contextlib
import mmap
import multiprocessing
import os
import random
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import models
import numpy as np
from engines import stream_together
from pairs import interleave, measurer, report
from transformers import LlamaConfig

import shardwise as sw
from shardwise import native
from shardwise.config import Options
from shardwise.distributed.link_speed import Link
from shardwise.host import Host
from shardwise.planning.candidates import Candidates, Workload
from shardwise.planning.hardware import Hardware
from shardwise.planning.model_config import ModelConfig
from shardwise.sharding.grid import Grid

CORES = sorted(os.sched_getaffinity(0))[:2]
GRIDS = [Grid(1), Grid(2), Grid(1, pp=2), Grid(1, dp=2)]
BATCHES = (1, 16)
MODELS = {"135M": models.SMOLLM, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct", "1B": None}
SETTLING_TOKENS = 3  # until all the requests of a batch are decoding
SMALL_SUM, LARGE_SUM = 64, 1 << 16  # bytes


def time_sums(rank, memory, results):
    os.sched_setaffinity(0, {CORES[rank]})
    style = native.module().WaitStyle(spin=True, futex=True)
    shared, heartbeat = np.frombuffer(memory, np.uint8), np.zeros(1, np.uint64)
    group = native.module().SharedGroup(shared, rank, 2, heartbeat, style, native.instruction_set())
    for size in (SMALL_SUM, LARGE_SUM):
        values, seconds = np.zeros(size // 4, np.float32), []
        for _ in range(2000):
            started = time.perf_counter()
            group.all_reduce(values)
            seconds.append(time.perf_counter() - started)
        if rank == 0:
            results.put(median(seconds))


def measure_link():
    """To the planner, an all-reduce between two ranks is two latencies and its bytes once."""
    forking = multiprocessing.get_context("fork")
    memory, results = mmap.mmap(-1, native.module().SharedGroup.bytes_needed(2)), forking.SimpleQueue()
    ranks = [forking.Process(target=time_sums, args=(rank, memory, results)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    small, large = results.get(), results.get()
    for rank in ranks:
        rank.join()
    return Link((LARGE_SUM - SMALL_SUM) / (large - small), small / 2)


def decode_rate(llm, prompts, tokens):
    """Tokens a second, summed over the requests while they all decode. Their prompts are cached already."""
    options = {"max_tokens": tokens + 2 * SETTLING_TOKENS, "temperature": 0, "ignore_eos": True}
    arrivals = [[] for _ in prompts]
    for piece in stream_together(llm, prompts, options):
        arrivals[piece.prompt_index] += [time.perf_counter()] * len(piece.token_ids)
    return sum(tokens / (each[SETTLING_TOKENS + tokens] - each[SETTLING_TOKENS]) for each in arrivals)


def estimated_rate(model, hardware, grid, workload):
    model_config = ModelConfig(model, Options(), Host(), hardware.available_for(grid))
    candidates = Candidates(model_config, model_config.expected_weights(), None, hardware, workload)
    return candidates.estimate(grid).tokens_per_second


def compare(name, model, limits, link, arguments):
    prompts = [random.choices(range(1000, 40_000), k=arguments.prompt_tokens) for _ in range(max(BATCHES))]
    measures = {(cores, job): partial(limits[cores], job) for cores in limits for job in ("decode", "prefill")}
    with contextlib.ExitStack() as stack:
        for grid in GRIDS:
            options = {"devices": "cpu", "threads": 1, "random_weights": name == "1B", "tokenizer": models.SMOLLM}
            llm = stack.enter_context(sw.LLM(model, **grid._asdict(), **options))
            llm.generate(prompts, max_tokens=1)
            for batch in BATCHES:
                measures[grid, batch] = partial(decode_rate, llm, prompts[:batch], arguments.tokens)
        samples = interleave(measures, arguments.pairs)

    context = arguments.prompt_tokens + SETTLING_TOKENS + arguments.tokens // 2
    core, host = (1e9 * median(samples[cores, "decode"]) for cores in (1, 2))
    print(f"{name}: one core reads {core / 1e9:.1f} GB/s, and two {host / 1e9:.1f}")
    for grid in GRIDS:
        flops = 1e9 * median(samples[grid.ranks, "prefill"]) / grid.ranks
        hardware = Hardware("cpu", 1, grid.ranks, 1e10, core, flops, link, link, host)
        print(f"{name} {grid}: a core has {flops / 1e9:.0f} GFLOP/s")
        for batch in BATCHES:
            estimate, measured = estimated_rate(model, hardware, grid, Workload(batch, context)), samples[grid, batch]
            times = [1000 * batch / each for each in measured]
            report(
                f"  batch {batch}, estimated over measured", [1000 * batch / estimate] * len(times), times, "ms a token"
            )
    report(f"{name} batch 16, pp=2 over tp=2", samples[Grid(1, pp=2), 16], samples[Grid(2), 16], "tokens/s")


def private_bytes(pid):
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def compare_cache_splits(arguments):
    def growth(tp):
        """The most that a rank grows by, once its buffers have been touched."""
        with sw.LLM(models.SMOLLM, tp=tp, random_weights=True, config_overrides={"num_key_value_heads": 1}) as llm:
            sizes = []
            for _ in range(2):
                llm.generate(random.choices(range(1000, 40_000), k=4096), max_tokens=1)
                sizes.append([private_bytes(rank.pid) for rank in llm.ranks])
        return [max(after - before for before, after in zip(*sizes, strict=True)) / 1e6]

    report("One KV head, a rank's memory for 4,096 tokens, tp=4 over tp=1", growth(4), growth(1), "MB")
    with sw.LLM(models.SMOLLM, tp=2, cache_split="positions") as split, sw.LLM(models.SMOLLM, tp=2) as usual:
        for length in (17, 2048):
            prompts = [random.choices(range(1000, 40_000), k=length)]
            rates = {llm: partial(decode_rate, llm, prompts, 32) for llm in (split, usual)}
            samples = interleave(rates, arguments.pairs)
            report(f"Decode after {length} tokens, by position over by heads", *samples.values(), "tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--prompt-tokens", type=int, default=17)
    parser.add_argument("--tokens", type=int, default=8, help="that are timed, for each request")
    parser.add_argument("--cache-splits", action="store_true", help="also compare the two ways to split the cache")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, CORES)
    if arguments.cache_splits:
        compare_cache_splits(arguments)
    link = measure_link()
    print(f"Between the cores: {link.bandwidth / 1e9:.1f} GB/s and {link.latency * 1e6:.2f} us")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.cpp")
        subprocess.run(["c++", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
        limits = {cores: stack.enter_context(measurer([program, str(cores)])) for cores in (1, 2)}
        LlamaConfig(tie_word_embeddings=True, dtype="bfloat16", **models.SHAPES["1B"]).save_pretrained(folder)
        for name in arguments.models:
            compare(name, MODELS[name] or folder, limits, link, arguments)


if __name__ == "__main__":
    main()
