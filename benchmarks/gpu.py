"""Speed on one GPU, against its limits and transformers, and a projection for several. It needs no network.

The parts of a round load and compile side by side. Once all are idle, they are timed one at a time.
"""

import argparse
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from gpu_parts import MARK, SCALES

RANKS = (2, 4, 8)
ROUNDS = {  # each with its share of the time. What a round holds fits in 80 GB.
    "decode": (5, ["limits", "ours 8B", "ours 1B", "their_decode 8B", "their_decode 1B"]),
    "mixed": (2.5, ["their_mixed"]),
    "widths": (3, ["ours 8B int8", "ours 8B int4", *(f"ours {name} {n}" for name in ("8B", "70B") for n in RANKS)]),
}


class Part:
    def __init__(self, scale, name):
        self.name, self._errors, self._figures = name, tempfile.TemporaryFile("w+"), queue.SimpleQueue()  # noqa: SIM115
        command = [sys.executable, Path(__file__).with_name("gpu_parts.py"), scale, *name.split()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        threading.Thread(target=self._read, daemon=True).start()

    def is_ready_by(self, deadline):
        return self._next(deadline, "loading") is not None

    def measure(self, deadline):
        with contextlib.suppress(OSError):  # its death is reported below
            print(file=self._process.stdin, flush=True)
        while figure := self._next(deadline, "measuring"):
            yield figure

    def end(self):
        """Its ranks leave when it does."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self):
        for line in self._process.stdout:
            if line.startswith(MARK):
                self._figures.put(json.loads(line.removeprefix(MARK)))
        self._figures.put(None)

    def _next(self, deadline, stage):
        """None once the part has ended."""
        try:
            if figure := self._figures.get(timeout=max(0, deadline - time.monotonic())):
                return figure
            fault = "failed" if self._process.wait(max(1, deadline - time.monotonic())) else None
        except (queue.Empty, subprocess.TimeoutExpired):
            fault = "ran out of time"
        self.end()
        if fault:
            self._errors.seek(0)
            print(f"{self.name} {fault} while {stage}.\n{self._errors.read()[-1500:]}".strip(), flush=True)
        return None


def run_round(scale, names, seconds, figures):
    start, parts = time.monotonic(), [Part(scale, name) for name in names]
    try:
        loading = seconds * (0.75 if len(parts) > 1 else 0.5)
        ready = [part for part in parts if part.is_ready_by(start + loading)]
        for index, part in enumerate(ready):
            later = len(ready) - index - 1
            left = start + seconds - time.monotonic()
            for name, value in part.measure(time.monotonic() + left / (1 + later / 3)):
                figures[name] = value
                print(f"  {name}: {value if isinstance(value, str) else f'{value:,.1f}'}", flush=True)
    finally:
        for part in parts:
            part.end()


def targets(scale, figures):
    """Each row has what is compared, a function that gives it, and the least that it should be."""

    def decode(name):
        return figures[f"tokens/s, decode, {name}"]

    def of_bandwidth(name):
        return decode(f"{name} bf16") * scale.shapes[name].streamed_bytes / figures["bytes/s of a copy"]

    def of_peak():
        flops_a_token = scale.shapes["8B"].prefill_flops(scale.prefill) / scale.prefill
        return figures["tokens/s, prefill"] * flops_a_token / figures["FLOP/s of a GEMM"]

    def over_their_best():
        best = max(figures[f"tokens/s, mixed, transformers {way}"] for way in ("padded", "continuous"))
        return figures["tokens/s, mixed"] / best

    return [
        ("Decode, 8B, of the bandwidth", lambda: of_bandwidth("8B"), 0.8),
        (
            "Decode, 8B, over compiled transformers",
            lambda: decode("8B bf16") / decode("8B, transformers compiled"),
            1.2,
        ),
        ("Decode, 1B, of the bandwidth", lambda: of_bandwidth("1B"), 0.6),
        ("Decode, 8B, int8 over bf16", lambda: decode("8B int8") / decode("8B bf16"), 1.5),
        ("Decode, 8B, int4 over bf16", lambda: decode("8B int4") / decode("8B bf16"), 2.0),
        (f"Prefill of {scale.prefill}, 8B, of the GEMM peak", of_peak, 0.65),
        (f"{scale.requests} mixed requests, 8B, over transformers' best", over_their_best, 2.0),
    ]


def show_targets(scale, figures):
    print(f"\n| On {figures.get('device', 'this device')} | Measured | Target | |\n|---|---|---|---|")
    is_complete = True
    for title, measure, least in targets(scale, figures):
        try:
            print(f"| {title} | {(value := measure()):.2f} | {least} | {'met' if value >= least else 'MISSED'} |")
        except KeyError:
            print(f"| {title} | | {least} | not measured |")
            is_complete = False
    return is_complete


def show_projection(scale, figures, all_reduce_us):
    print(f"\nA projection, with {all_reduce_us:g} µs assumed for each all-reduce.", end=" ")
    print(f"70B is timed on {scale.timed_layers} layers, and scaled by the bytes that a step reads.\n")
    print("| Model | Ranks | One rank's step, ms | All-reduces, ms | Tokens/s |\n|---|---|---|---|---|")
    for name, ranks in ((name, ranks) for name in ("8B", "70B") for ranks in RANKS):
        share = scale.shapes[name].share(ranks)
        if rate := figures.get(f"tokens/s, decode, {name} {ranks}"):
            step = 1e3 / rate * share.streamed_bytes / scale.timed_share(name, ranks).streamed_bytes
            sums = (2 * share.layers + 2) * all_reduce_us / 1e3  # with the embedding's and the sampler's
            print(f"| {name} | {ranks} | {step:.2f} | {sums:.2f} | {1e3 / (step + sums):.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=540, help="the limit for all rounds together")
    parser.add_argument("--rounds", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--all-reduce-us", type=float, default=10, help="the cost that the projection assumes")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes on the CPU, to try this script")
    arguments = parser.parse_args()
    scale, deadline, figures = "tiny" if arguments.tiny else "real", time.monotonic() + arguments.seconds, {}
    for index, name in enumerate(arguments.rounds):
        weights = [ROUNDS[each][0] for each in arguments.rounds[index:]]
        seconds = (deadline - time.monotonic()) * weights[0] / sum(weights)
        print(f"Round {name}, for at most {seconds:.0f} s", flush=True)
        run_round(scale, ROUNDS[name][1], seconds, figures)
    is_complete = show_targets(SCALES[scale], figures)
    show_projection(SCALES[scale], figures, arguments.all_reduce_us)
    sys.exit(0 if is_complete else 1)


if __name__ == "__main__":
    main()
