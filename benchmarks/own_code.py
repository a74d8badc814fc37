"""Measures a Llama on transformers' code beside the optimized implementation, in the same engine."""

import random
import time
from functools import partial

import models
from engines import JOBS, TOKEN_IDS, shardwise, speed
from flags import parse_with_workspace, parser_for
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
    parts = {"models": ["135M", "1B"], "bits": list(WIDTHS), "jobs": ["decode", "batch", "prefill", "turn"]}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--tp", type=int, default=2)
    given = parse_with_workspace(parser)
    for name in given.models:
        for width in given.bits:
            compare(name, width, given)
