"""Starting the engines, and the program that measures the machine's limits, each in a process of its own."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from engines import THREADS
from pairs import interleave, measurer

HERE = Path(__file__).resolve().parent


def start_limits(workspace):
    program = workspace / "limits"
    subprocess.run(["c++", "-O2", "-march=native", "-pthread", HERE / "limits.cpp", "-o", program], check=True)
    return measurer([program, str(THREADS)])


def start_engine(peers, kind, model, **options):
    python = sys.executable if kind in ("shardwise", "transformers") else peers / "bin/python"
    return measurer([python, HERE / "engines.py", kind, model, json.dumps(options)])


def fastest(running, job, rounds=3):
    """The peer at its best settings for this job."""
    for measure in running.values():  # so that none is still loading while another is timed
        measure("decode" if job == "prefill" else job)
    trials = interleave({name: partial(measure, job) for name, measure in running.items()}, rounds)
    speeds = {name: max(samples) for name, samples in trials.items()}
    print(f"  tried for {job}: " + ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items()), flush=True)
    best = max(speeds, key=speeds.get)
    return {best: running[best]}
