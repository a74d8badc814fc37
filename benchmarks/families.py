"""Measures speed and memory beside llama.cpp, on GGUF files in real models' shapes."""

import contextlib
import itertools
import random
import re
import time
from functools import partial
from pathlib import Path

from engines import JOBS, TOKEN_IDS
from flags import parse_with_workspace, parser_for
from measurers import fastest, start_engine, start_limits
from pairs import interleave, report
from random_gguf import active_bytes, random_gguf
from shapes import SHAPES, gpt_oss_20b, llama_of_equal_bytes

import shardwise as sw

HYBRID = "Qwen3.5-4B"


def file_of(name, shape):
    kind = "MXFP4" if shape.architecture == "gpt-oss" else ARGUMENTS.type
    path = ARGUMENTS.workspace / f"{name}-{shape.keys['block_count']}-layers-{kind}.gguf"
    return random_gguf(path, shape, ARGUMENTS.type)


def start_ours(path):
    return start_engine(ARGUMENTS.peers, "shardwise", path, tp=ARGUMENTS.tp)


def measure_in_turns(running, job):
    for measure in running.values():  # so that none is still loading while another is timed
        measure("decode")
    return interleave({label: partial(measure, job) for label, measure in running.items()}, ARGUMENTS.pairs)


def speed(name):
    path = file_of(name, SHAPES[name])
    with contextlib.ExitStack() as stack:
        ours, limit = stack.enter_context(start_ours(path)), stack.enter_context(start_limits(ARGUMENTS.workspace))
        ours("prefill")
        for sequences, jobs in itertools.groupby(ARGUMENTS.jobs, lambda job: JOBS[job].sequences):
            start = partial(start_engine, ARGUMENTS.peers, "LlamaCpp", path, sequences=sequences)
            with start(flash_attn=False) as plain, start(flash_attn=True) as flash:
                for job in jobs:
                    peer = fastest({"llama.cpp": plain, "llama.cpp flash": flash}, job, rounds=2)
                    compare(name, job, {"ours": ours} | peer | ({"limit": limit} if job == "decode" else {}))


def compare(name, job, running):
    samples = measure_in_turns(running, job)
    ours, limits = samples.pop("ours"), samples.pop("limit", None)
    for label, theirs in samples.items():
        report(f"{name} {job}, tp={ARGUMENTS.tp} over {label}", ours, theirs, "tokens/s")
    if limits:
        gigabytes = 1e-9 * active_bytes(SHAPES[name], ARGUMENTS.type)
        report("  active weights over the memory read limit", [gigabytes * each for each in ours], limits, "GB/s")


def hybrid():
    paths = file_of(HYBRID, SHAPES[HYBRID]), file_of("Llama", llama_of_equal_bytes())
    with start_ours(paths[0]) as first, start_ours(paths[1]) as second:
        for job in ARGUMENTS.jobs:
            samples = measure_in_turns({"hybrid": first, "llama": second}, job)
            report(f"{HYBRID} {job}, over a Llama of equal bytes", *samples.values(), "tokens/s")


def chat(name):
    """The second turn has the first reply as it was generated, or another, as when a template drops the reasoning."""

    def turn(prompt):
        started = time.perf_counter()
        pieces = [(time.perf_counter(), each) for each in llm.stream(prompt, max_tokens=16, ignore_eos=True)]
        return pieces[0][0] - started, [token for _, piece in pieces for token in piece.token_ids]

    def text(count):
        return random.choices(TOKEN_IDS, k=count)

    rounds = []
    with sw.LLM(file_of(name, SHAPES[name]), tp=ARGUMENTS.tp) as llm:
        turn(text(64))
        for _ in range(ARGUMENTS.chats):
            seconds, reply = turn(prompt := text(2000))
            rounds.append([seconds, *(turn(prompt + each + text(20))[0] for each in (reply, text(16)))])
    first, kept, replaced = zip(*rounds, strict=True)
    report(f"{name} first token of the second turn, over the first turn's", kept, first, "s", digits=3)
    report("  with the reply replaced", replaced, first, "s", digits=3)


def memory(name):
    path = file_of(name, gpt_oss_20b(layers=24) if name == "gpt-oss-20b" else SHAPES[name])
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far, such as from writing the file
    with sw.LLM(path, tp=ARGUMENTS.tp) as llm:
        llm.generate(random.choices(TOKEN_IDS, k=512), max_tokens=16, ignore_eos=True)
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in ("self", *(rank.pid for rank in llm.ranks))]
        weights = sum(rank.weight_bytes for rank in llm.ranks)
    caller, *ranks = (1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses)
    size = path.stat().st_size
    shares = f"weights {weights / size:.2f}x, the ranks' whole peaks {sum(ranks) / size:.2f}x"
    print(f"{name}, a file of {size / 1e6:.0f} MB: {shares}, and {caller / 1e6:.0f} MB in the caller")


if __name__ == "__main__":
    parts = {"only": ["speed", "hybrid", "chat", "memory"], "models": SHAPES, "jobs": ["decode", "prefill", "batch"]}
    parser = parser_for(__doc__, parts)
    types = ["Q4_K_M", "Q6_K", "IQ4_XS", "Q4_0", "Q8_0"]
    parser.add_argument("--type", choices=types, default=types[0], help="Of the files, except that of gpt-oss.")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--chats", type=int, default=3, help="For each model.")
    ARGUMENTS = parse_with_workspace(parser)
    for part in ARGUMENTS.only:
        if part == "hybrid":
            hybrid()
            continue
        for model in ARGUMENTS.models:
            globals()[part](model)
