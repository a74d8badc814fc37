"""Measuring two things in turns, so that the machine's moods touch both."""

import contextlib
import subprocess
import time
from statistics import median


def interleave(measures, rounds):
    """Each measure once in every round, in an order that alternates."""
    samples = {name: [] for name in measures}
    for index in range(rounds):
        for name in list(measures)[:: -1 if index % 2 else 1]:
            time.sleep(0.1)  # lets the last one's threads stop spinning
            samples[name].append(measures[name]())
    return samples


def report(what, ours, theirs, unit, digits=2):
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, middle, high = (f"{pick(ratios):.{digits}f}" for pick in (min, median, max))
    print(f"{what}: {median(ours):.4g} / {median(theirs):.4g} {unit} = {middle}x ({low} to {high})", flush=True)


@contextlib.contextmanager
def measurer(command):
    """A process that answers each line with a figure."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def measure(job):
            print(job, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield measure
