"""Measures XLA host devices: decoding beside the other backends, and compiling. See docs/performance.md."""

import argparse
import contextlib
import os
import tempfile
import time
from functools import partial

import models
from pairs import interleave, report

import shardwise as sw

PROMPT, NEW_TOKENS = list(range(100, 132)), 48
WIDTHS = {"float32": {"dtype": "float32"}, "bfloat16": {}, "int8": {"quantize": "int8"}}


def tokens_per_second(llm):
    """From the first token to the last."""
    times = [time.perf_counter() for _ in llm.stream(PROMPT, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)]
    return (len(times) - 1) / (times[-1] - times[0])


def decode(pairs):
    for width, options in WIDTHS.items():
        with contextlib.ExitStack() as stack:
            measures = {}
            for backend in ("xla", "reference", "cpu"):
                llm = stack.enter_context(sw.LLM(models.SMOLLM, tp=2, backend=backend, **options))
                measures[backend] = partial(tokens_per_second, llm)
                measures[backend]()
            samples = interleave(measures, pairs)
        for peer in ("reference", "cpu"):
            report(f"{width}, xla / {peer}", samples["xla"], samples[peer], "tokens/s")


def seconds_to_compile():
    with sw.LLM(models.SMOLLM, tp=2, devices="xla", max_context=128, buckets={"batch": [1, 8]}) as llm:
        started = time.perf_counter()
        llm.warmup()
        return time.perf_counter() - started


def starts(pairs):
    samples = []
    for _ in range(pairs):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
            samples.append([seconds_to_compile() for _ in range(2)])
    first, second = zip(*samples, strict=True)
    report("warm-up, second start / first", second, first, "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["decode", "starts"])
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    {"decode": decode, "starts": starts}[arguments.measure](arguments.pairs)
