"""Seeded damage to bytes, and caps under which a reader must deal with it."""

import contextlib
import re
import resource
import signal
from pathlib import Path

import pytest

_MOST_BYTES = 400 << 20
_TIMERS = [(signal.SIGPROF, signal.ITIMER_PROF, 5), (signal.SIGALRM, signal.ITIMER_REAL, 120)]  # CPU and clock seconds
_EDGES = [0, 1, 2, 3, 255, 256, 65_535, 1 << 20, 1 << 24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**63, 2**64 - 1]


def seeds(exhaustive):
    """Gives a test its `seed`: one by default, and so many more in the exhaustive tier."""
    more = [pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, exhaustive + 1)]
    return pytest.mark.parametrize("seed", [0, *more])


def damaged(generator, data, places=None):
    """Other bytes than `data`, and what was done to them. The damage starts at one of `places`."""
    while True:
        at = generator.choice(places or range(len(data)))
        count, source = generator.choice([1, 1, 2, 4, 8, 8, 64, 4096]), generator.randrange(len(data))
        edge = generator.choice(_EDGES).to_bytes(8, "little")[: generator.choice([4, 8])]
        changes = {  # the new bytes, and how many they replace
            "a flipped bit": (bytes([data[at] ^ 1 << generator.randrange(8)]), 1),
            "a step": (bytes([(data[at] + generator.choice([-1, 1])) % 256]), 1),
            "an extreme number": (edge, len(edge)),
            "noise": (generator.randbytes(count), count),
            "zeros": (bytes(count), count),
            "a copy": (data[source : source + count], count),
            "an insertion": (generator.randbytes(count), 0),
            "a deletion": (b"", count),
            "a cut": (b"", len(data)),
        }
        [kind] = generator.choices(list(changes), [6, 3, 4, 2, 2, 1, 1, 1, 1])
        new, replaced = changes[kind]
        result = data[:at] + (new[: len(data) - at] if replaced else new) + data[at + replaced :]
        if result != data:
            return result, f"{kind} at byte {at}: {new[:8].hex()}"


@contextlib.contextmanager
def capped(case):
    """The caps are far above what a case needs, and only catch a hang or a runaway. Failures name the case."""

    def time_out(*_):
        pytest.fail("It took too long.")  # no Exception, so no reader catches it

    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    with contextlib.ExitStack() as undo:
        undo.callback(resource.setrlimit, resource.RLIMIT_DATA, limits := resource.getrlimit(resource.RLIMIT_DATA))
        resource.setrlimit(resource.RLIMIT_DATA, (used + _MOST_BYTES, limits[1]))
        for number, timer, seconds in _TIMERS:
            undo.callback(signal.signal, number, signal.signal(number, time_out))
            undo.callback(signal.setitimer, timer, 0)
            signal.setitimer(timer, seconds)
        try:
            yield
        except BaseException as error:
            error.add_note(f"The case: {case}")
            raise


def assert_is_no_runaway(error):
    """An error of ours must not merely wrap one that the cap on memory caused."""
    while error:
        assert not isinstance(error, MemoryError), repr(error)
        error = error.__cause__
