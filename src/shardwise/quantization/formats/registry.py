"""The weight formats, by name."""

from shardwise.quantization.formats.fp8 import FP8
from shardwise.quantization.formats.int4 import INT4
from shardwise.quantization.formats.int8 import INT8

FORMATS = {each.name: each for each in (INT8, INT4, FP8)}


def smaller_formats(kind: str | None) -> list[str]:
    """The first listed of each smaller width, widest first. None stands for unquantized weights."""
    by_bits = {each.bits: each.name for each in reversed(FORMATS.values())}
    return [by_bits[bits] for bits in sorted(by_bits, reverse=True) if kind is None or bits < FORMATS[kind].bits]
