"""The CPU backend against the number of cores and ranks, and with each instruction set. It needs no network.

The weights are random, in the shape of Llama-3.2-1B. Every case loads at once, which takes 2.5 GB for each in bfloat16,
and then one at a time is timed. Decode starts from one token. The prompt of a prefill grows with the cores.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from gpu_shapes import SCALES
from pairs import measurer

import shardwise as sw
from shardwise import native

CORES = len(os.sched_getaffinity(0))
BATCH = 16
MOST_ERROR = 0.15  # sixteen random layers turn another rounding into up to 0.05, and a wrong kernel gives about 1


class Case(NamedTuple):
    weights: str
    instructions: str
    ranks: int
    threads: int  # of each rank

    @property
    def cores(self):
        return self.ranks * self.threads

    @property
    def prompt_tokens(self):
        return min(512, max(32, 16 * self.cores))


def cases_for(cores, widths):
    """The most telling first. The logits of each are compared with those of the first that has its weights."""
    best, *others = sets = [each for each in native.module().instruction_sets() if each != "portable"] or ["portable"]
    exact = next((each for each in sets if each not in ("amx", "avx512_bf16")), best)  # it does not round inputs
    layouts = [(each, 1, cores) for each in (exact, best)]
    layouts += [(best, ranks, cores // ranks) for ranks in (2, 4) if ranks <= cores]
    layouts += [(best, 1, threads) for threads in (cores // 2, cores // 4, 1) if threads]
    layouts += [(each, 1, cores) for each in others if each != "avx512"]
    return [Case(weights, *layout) for layout in dict.fromkeys(layouts) for weights in widths]


def best_rate(work, least_seconds):
    """`work` returns its number of tokens."""
    rates, end = [], time.perf_counter() + least_seconds
    while not rates or time.perf_counter() < end:
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def serve(case, folder, vocabulary, least_seconds, pipe):
    os.environ["SHARDWISE_ISA"] = case.instructions
    options = {"devices": "cpu", "tp": case.ranks, "threads": case.threads, "kv_cache_tokens": 4096}
    with sw.LLM(
        folder, random_weights=True, quantize=case.weights if "int" in case.weights else None, **options
    ) as llm:

        def run(batch, length, new):  # fresh prompts, so that no prefix is reused
            prompts = [random.choices(range(vocabulary), k=length) for _ in range(batch)]
            llm.generate(prompts, max_tokens=new, temperature=0)
            return batch * (length + new - 1)

        pipe.send(sum(rank.weight_bytes for rank in llm.ranks))
        pipe.recv()
        logits = llm.logits(list(range(24))).numpy()[-4:] if case.cores == CORES else None
        jobs = [(1, 1, max(2, case.cores)), (1, case.prompt_tokens, 1), *[(BATCH, 1, 6)] * (case.cores == CORES)]
        pipe.send(([best_rate(lambda job=job: run(*job), least_seconds) for job in jobs], logits))
        pipe.recv()  # closing would disturb the next case


def start(case, *arguments):
    """A fork, so that transformers is imported once."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, args=(case, *arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def answer(pipe, deadline):
    """None if it is late, or has failed."""
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else None
    except EOFError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=["bf16", "int8", "int4"], default=["bf16", "int4"])
    parser.add_argument("--seconds", type=float, default=300, help="cases that would start later are left out")
    parser.add_argument("--timing-seconds", type=float, default=0.25, help="how long each measurement is repeated")
    parser.add_argument("--tiny", action="store_true", help="a tiny shape, to try this script")
    arguments, began = parser.parse_args(), time.monotonic()
    deadline, shape = began + arguments.seconds, SCALES["tiny" if arguments.tiny else "real"].shapes["1B"]
    cases, about = cases_for(CORES, arguments.weights), Path("/proc/cpuinfo").read_text()
    print(*re.findall(r"(?m)^(?:model name|model|siblings|cpu cores)\s*:.*", about)[:4], sep="; ")
    print(f"{CORES} CPUs; AMX {'is' if 'amx_tile' in about else 'is not'} listed; usable:", end=" ")
    print(*native.module().instruction_sets(), flush=True)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.cpp")
        compiler = subprocess.Popen(["c++", "-O2", "-march=native", "-pthread", source, "-o", program])
        from transformers import LlamaConfig  # noqa: F401

        Path(folder, "config.json").write_text(json.dumps(shape.config()))
        started = {case: start(case, folder, shape.vocabulary, arguments.timing_seconds) for case in cases}
        compiler.wait()
        readers = {count: stack.enter_context(measurer([program, str(count)])) for count in {c.cores for c in cases}}
        sizes = {case: answer(pipe, began + 0.7 * arguments.seconds) for case, (_, pipe) in started.items()}
        for case in (case for case in cases if not sizes[case]):
            started[case][0].kill()
        print(f"Loaded after {time.monotonic() - began:.0f} s. Speeds are in tokens/s.\n")
        titles = "Weights | Instructions | Ranks | Threads | Read, GB/s | Decode | Of the bandwidth | Prefill (tokens)"
        print(f"| {titles} | Decode of {BATCH} | Logits' relative error |\n{'|---' * 10}|", flush=True)
        bandwidths, expected, all_well = {}, {}, True
        for case, (_, pipe) in started.items():
            if sizes[case] and time.monotonic() < deadline:
                if case.cores not in bandwidths:
                    bandwidths[case.cores] = readers[case.cores]("decode")
                pipe.send(None)
            row = f"| {case.weights} | {case.instructions} | {case.ranks} | {case.threads} |"
            if not (measured := answer(pipe, deadline + 2 if time.monotonic() < deadline else 0)):
                print(row, "not measured |", flush=True)
                all_well = False
                continue
            ((decode, prefill, *batch), logits), read, more = measured, bandwidths[case.cores], "| |"
            if batch:
                exact = expected.setdefault(case.weights, logits)
                error = (((logits - exact) ** 2).sum() / (exact**2).sum()) ** 0.5
                more, all_well = f"{batch[0]:.0f} | {error:.2g} |", all_well and error < MOST_ERROR
            share = decode * sizes[case] / read / 1e9
            print(
                row,
                f"{read:.0f} | {decode:.1f} | {share:.0%} | {prefill:.0f} ({case.prompt_tokens}) |",
                more,
                flush=True,
            )
        print(f"\nEnded after {time.monotonic() - began:.0f} s.")
    sys.exit(0 if all_well else 1)


if __name__ == "__main__":
    main()
