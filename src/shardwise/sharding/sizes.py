"""Sizes, rates and times as people read and write them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from shardwise.errors import InvalidArgument

_DECIMAL = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_PREFIXES = _DECIMAL | {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTP", 1)}


class Quantity(NamedTuple):
    """Case matters in a unit, since a B is eight times a b."""

    units: Mapping[str, float]
    least: str
    most: str
    examples: str

    def read(self, name: str, text: str) -> float:
        """In bytes, operations and seconds."""
        if (value := self._value_of(text)) is None:
            raise InvalidArgument(f"{name} must be a number with a unit, such as {self.examples}, not {text!r}.")
        if not (self._value_of(self.least) or 0) <= value <= (self._value_of(self.most) or 0):
            raise InvalidArgument(f"{name} must be from {self.least} to {self.most}, not {text!r}.")
        return value

    def _value_of(self, text: str) -> float | None:
        match = re.fullmatch(r"(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) *(\S+)", text.strip())
        return float(match[1]) * self.units[match[2]] if match and match[2] in self.units else None


def _prefixed(units: Mapping[str, float], prefixes: Mapping[str, float] = _PREFIXES) -> dict[str, float]:
    return {prefix + unit: factor * size for prefix, factor in prefixes.items() for unit, size in units.items()}


SIZE = Quantity(_prefixed({"B": 1}), "1MB", "1PB", "80GB or 80GiB")
BANDWIDTH = Quantity(
    _prefixed({"B/s": 1, "Bps": 1} | dict.fromkeys(["b/s", "bit/s", "bps"], 1 / 8)),
    "1Mb/s",
    "1PB/s",
    "50GB/s in bytes or 400Gb/s in bits",
)
ARITHMETIC = Quantity(
    _prefixed(dict.fromkeys(["FLOP/s", "FLOPS", "FLOPs", "Flops", "flop/s", "flops"], 1), _DECIMAL),
    "1MFLOP/s",
    "1000PFLOP/s",
    "989TFLOP/s",
)
# The micro sign and the Greek letter look alike.
_MICROSECONDS = dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], 1e-6)
LATENCY = Quantity({"ns": 1e-9, "ms": 1e-3, "s": 1} | _MICROSECONDS, "1ns", "1s", "5us or 2ms")


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
