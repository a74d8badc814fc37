"""Speed on one GPU, against its limits and transformers, and a projection for several. It needs no network.

As many parts as the memory holds load and compile side by side. Once they are idle, they are timed one at a time, and
the next ones start. A part that compiles for long goes on beside those, and is paused while any part is timed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from gpu_parts import MARK, RANKS, parts_of
from gpu_shapes import SCALES

MORE_REFERENCES = ("8B-reference", "1B-reference-int8", "1B-reference-int4", "moe4-reference", "hybrid-reference")
ONLY_IF_NAMED = (*MORE_REFERENCES, "transformers-moe4", "transformers-hybrid", "transformers-mixed-compiled")
THEIR_WAYS = ("padded", "continuous", "continuous with graphs")


class Process:
    """A part that is running."""

    def __init__(self, scale, name, part, on_figure):
        self.name, self.part, self.is_ready = name, part, False
        self._errors, self._on_figure = tempfile.TemporaryFile("w+"), on_figure  # noqa: SIM115
        command = [sys.executable, Path(__file__).with_name("gpu_parts.py"), scale, name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_loading(self):
        return not self.is_ready and self._process.poll() is None

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self._process.poll() is None:
                os.killpg(self._process.pid, number)

    def measure(self, deadline):
        with contextlib.suppress(OSError):  # its death is reported when it is ended
            print(file=self._process.stdin, flush=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))

    def end(self):
        """Its ranks leave when it does. Returns whether all went well."""
        status = self._process.poll()
        self.send(signal.SIGKILL)
        self._process.wait()
        self._reader.join(1)
        self._errors.seek(0)
        errors = self._errors.read()
        if status != 0:
            fault = f"{'failed' if status else 'ran out of time'} while {'measuring' if self.is_ready else 'loading'}"
            print(f"{self.name} {fault}.\n{errors[-1500:]}".strip(), flush=True)
        elif errors.strip() and not self.name.startswith("transformers"):  # such as the notice of a fall-back
            print(f"{self.name} said: {errors[-600:].strip()}", flush=True)
        return status == 0

    def _read(self):
        for line in self._process.stdout:
            if line.startswith(MARK):
                name, value = json.loads(line.removeprefix(MARK))
                self._on_figure(*((self.name, "ready") if name == "ready" else (name, value)))
                self.is_ready |= name == "ready"


def run_parts(scale, waiting, room, at_once, seconds):
    """The figures by name, and whether every part ended well."""
    start, figures, running, ends = time.monotonic(), {}, [], []

    def on_figure(name, value):
        figures[name], shown = value, value if isinstance(value, str) else f"{value:,.1f}"
        print(f"[{time.monotonic() - start:3.0f} s] {name}: {shown}\n", end="", flush=True)

    try:
        while (waiting or running) and (left := start + seconds - time.monotonic()) > 0:
            for name, part in list(waiting.items()):
                fits = sum(each.part.bytes for each in running) + part.bytes <= room and len(running) < at_once
                if fits or not running:
                    running.append(Process(scale, name, waiting.pop(name), on_figure))
            # Whatever still loads when a quarter of the time is left gives way to those that are ready.
            awaited, until = [each for each in running if not each.part.compiles_long], time.monotonic() + 0.75 * left
            while time.monotonic() < until and (any if awaited else all)(
                each.is_loading for each in awaited or running
            ):
                time.sleep(0.05)
            is_late = time.monotonic() >= until
            paused = [each for each in running if each.is_loading and each.part.compiles_long and not is_late]
            for each in paused:
                each.send(signal.SIGSTOP)
            for each in sorted((each for each in running if each not in paused), key=lambda each: each.is_ready):
                if each.is_ready:
                    each.measure(start + seconds)
                running.remove(each)
                ends.append(each.end())
            for each in paused:
                each.send(signal.SIGCONT)
    finally:
        ends += [each.end() for each in running]
    if waiting:
        print(f"No time was left for {', '.join(waiting)}.")
    return figures, all(ends) and not waiting


def targets(scale, figures):
    """Each row has what is compared, a function that gives it, and the least that it should be."""

    def ratio(ours, theirs, what="decode of 1"):
        return figures[f"{ours}, {what}"] / figures[f"{theirs}, {what}"]

    def of_bandwidth(name):
        bandwidth = 1e9 * max(figures["GB/s of a copy"], figures["GB/s of a sum"])
        return figures[f"{name}, decode of 1"] * scale.shapes[name].streamed_bytes / bandwidth

    def of_peak():
        flops_a_token = scale.shapes["8B"].prefill_flops(scale.prefill) / scale.prefill
        return figures["8B, prefill"] * flops_a_token / (1e12 * figures["TFLOP/s of a GEMM"])

    def over_their_best():
        ways = [*THEIR_WAYS, "padded and compiled"]
        needed = [way for way in THEIR_WAYS if f"transformers {way} failed" not in figures]
        ways = [way for way in ways if way in needed or f"transformers {way}, mixed" in figures] or THEIR_WAYS
        return min(ratio("8B", f"transformers {way}", "mixed") for way in ways)

    for name, least in [("8B", 0.8), ("1B", 0.6)]:
        yield f"Decode, {name}, of the bandwidth", partial(of_bandwidth, name), least
        yield f"Decode, {name}, over compiled transformers", partial(ratio, name, f"transformers {name} compiled"), 1.2
    for width, least in [("int8", 1.5), ("int4", 2.0)]:
        for batch in scale.batches:
            measure = partial(ratio, f"8B-{width}", "8B", f"decode of {batch}")
            yield f"Decode of {batch}, 8B, {width} over bf16", measure, least if batch == 1 else 1.0
    for name, title in [("moe", "30B MoE"), ("hybrid", "4B hybrid")]:
        yield f"Decode, {title}, of the bandwidth on its active weights", partial(of_bandwidth, name), 0.5
    yield f"Prefill of {scale.prefill}, 8B, of the GEMM peak", of_peak, 0.65
    yield f"{scale.requests} mixed requests, 8B, over transformers' best", over_their_best, 2.0
    for part in ["1B-reference", *(each for each in MORE_REFERENCES if f"{each}, prefill" in figures)]:
        for what in ["decode of 1", f"decode of {scale.batches[-1]}", "prefill"]:
            measure = partial(ratio, part, f"transformers {part.partition('-')[0]} eager", what)
            yield f"{what.capitalize()}, {part}, over eager transformers in bf16", measure, 1.0


def show_targets(scale, figures):
    print(f"\n| On {figures.get('device', 'this device')} | Measured | Target | |\n|---|---|---|---|")
    for title, measure, least in targets(scale, figures):
        try:
            print(f"| {title} | {(value := measure()):.2f} | {least} | {'met' if value >= least else 'MISSED'} |")
        except KeyError:
            print(f"| {title} | | {least} | not measured |")


def show_projection(scale, figures, all_reduce_us):
    print(f"\nA projection, with {all_reduce_us:g} µs assumed for each all-reduce.", end=" ")
    print(f"70B is timed on {scale.timed_layers} layers, and scaled by the bytes that a step reads.\n")
    print("| Model | Ranks | One rank's step, ms | All-reduces, ms | Tokens/s |\n|---|---|---|---|---|")
    for name, ranks in ((name, ranks) for name in ("8B", "70B") for ranks in RANKS):
        share = scale.shapes[name].share(ranks)
        if rate := figures.get(f"{name}/{ranks}, decode of 1"):
            step = 1e3 / rate * share.streamed_bytes / scale.timed_share(name, ranks).streamed_bytes
            sums = (2 * share.layers + 2) * all_reduce_us / 1e3  # with the embedding's and the sampler's
            print(f"| {name} | {ranks} | {step:.2f} | {sums:.2f} | {1e3 / (step + sums):.0f} |")


def main():
    names = list(parts_of(SCALES["real"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"in this order. 8B/2 is one of two ranks. From: {' '.join(names)}")
    parser.add_argument("--without", nargs="+", choices=names, default=[], metavar="PART", help="parts to leave out")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for all parts together")
    parser.add_argument("--gb", type=float, default=80, help="the GPU memory that the parts may take at once")
    parser.add_argument("--all-reduce-us", type=float, default=10, help="the cost that the projection assumes")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes on the CPU, to try this script")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part {', '.join(unknown)}. They are: {' '.join(names)}")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # or a paused part would stay
    scale = "tiny" if arguments.tiny else "real"
    parts, chosen = parts_of(SCALES[scale]), arguments.parts or [name for name in names if name not in ONLY_IF_NAMED]
    waiting = {name: parts[name] for name in chosen if name not in arguments.without}
    print("Figures without a unit are tokens/s.", flush=True)
    at_once = max(3, len(os.sched_getaffinity(0)) * 3 // 4)
    figures, ended_well = run_parts(scale, waiting, arguments.gb * 1e9, at_once, arguments.seconds)
    show_targets(SCALES[scale], figures)
    show_projection(SCALES[scale], figures, arguments.all_reduce_us)
    sys.exit(0 if ended_well else 1)


if __name__ == "__main__":
    main()
