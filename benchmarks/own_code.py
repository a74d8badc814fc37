"""Measures a Llama on transformers' code beside the optimized implementation, in the same engine."""

import argparse
import os
import random
import time
from functools import partial
from pathlib import Path

import models
from engines import JOBS, TOKEN_IDS, shardwise, speed
from measurers import HERE, QUIET
from pairs import interleave, report

WIDTHS = {"16": None, "8": "int8", "4": "int4"}


def second_turn(steps, history):
    """Turns per second: the time to the first token, once the chat's earlier 512 tokens are in the cache."""
    started = time.perf_counter()
    list(steps([history + random.choices(TOKEN_IDS, k=20)], 1))
    return 1 / (time.perf_counter() - started)


def compare(model, bits, arguments):
    start = partial(shardwise, models.folder(model, arguments.workspace), tp=arguments.tp, quantize=WIDTHS[bits])
    running = {"own code": start(model_impl="transformers"), "optimized": start()}
    history = random.choices(TOKEN_IDS, k=512)
    for job in arguments.jobs:
        measure = partial(second_turn, history=history) if job == "turn" else partial(speed, job=JOBS[job])
        measures = {name: partial(measure, steps) for name, steps in running.items()}
        interleave(measures, 1)
        samples = interleave(measures, arguments.pairs).values()
        report(f"{model}, {bits} bits, {job}", *samples, "turns/s" if job == "turn" else "tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"models": ["135M", "1B"], "bits": list(WIDTHS), "jobs": ["decode", "batch", "prefill", "turn"]}
    for flag, choices in parts.items():
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--workspace", type=Path, default=HERE.parent / ".peers" / "models")
    given = parser.parse_args()
    os.environ |= QUIET
    for name in given.models:
        for width in given.bits:
            compare(name, width, given)
