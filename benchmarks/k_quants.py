"""Measures memory and speed on the kinds of GGUF files that people download most, beside llama.cpp."""

import contextlib
import random
import re
from functools import partial
from pathlib import Path

from engines import JOBS, TOKEN_IDS
from flags import parse_with_workspace, parser_for
from measurers import fastest, start_engine, start_limits
from pairs import interleave, report
from random_gguf import active_bytes, random_gguf
from shapes import llama_1b

import shardwise as sw


def memory(mix, path):
    with sw.LLM(path, tp=2) as llm:
        llm.generate(random.choices(TOKEN_IDS, k=16), max_tokens=16, ignore_eos=True)
        statuses = [Path(f"/proc/{rank.pid}/status").read_text() for rank in llm.ranks]
        held = sum(rank.weight_bytes for rank in llm.ranks)
    peaks, size = sum(1024 * int(re.search(r"VmHWM:\s*(\d+)", each)[1]) for each in statuses), path.stat().st_size
    print(f"{mix}, {size / 1e6:.0f} MB: weights {held / size:.3f}x, both ranks' whole peaks {peaks / size:.3f}x")


def speed(mix, path, job):
    with contextlib.ExitStack() as stack:
        start = partial(start_engine, ARGUMENTS.peers, "LlamaCpp", path, sequences=JOBS[job].sequences)
        running = {"ours": stack.enter_context(start_engine(ARGUMENTS.peers, "shardwise", path, tp=2))}
        if job == "decode":
            running["limit"] = stack.enter_context(start_limits(ARGUMENTS.workspace))
        for measure in running.values():
            measure("decode")
        variants = {
            f"llama.cpp{' flash' * each}": stack.enter_context(start(flash_attn=each)) for each in (False, True)
        }
        [(label, running["peer"])] = fastest(variants, job, rounds=1).items()
        samples = interleave({name: partial(measure, job) for name, measure in running.items()}, ARGUMENTS.pairs)
    report(f"{mix} {job}, over {label}", samples["ours"], samples["peer"], "tokens/s")
    if job == "decode":
        read = [1e-9 * active_bytes(llama_1b(), mix) * each for each in samples["ours"]]
        report("  over the memory read limit", read, samples["limit"], "GB/s")


if __name__ == "__main__":
    parts = {"types": ["Q4_K_M", "Q6_K", "IQ4_XS"], "jobs": ["memory", "decode", "batch", "prefill"]}
    parser = parser_for(__doc__, parts)
    ARGUMENTS = parse_with_workspace(parser)
    for mix in ARGUMENTS.types:
        path = random_gguf(ARGUMENTS.workspace / f"1B-{mix}.gguf", llama_1b(), mix)
        for job in ARGUMENTS.jobs:
            memory(mix, path) if job == "memory" else speed(mix, path, job)
