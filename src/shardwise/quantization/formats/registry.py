"""The weight formats, by name."""

from shardwise.quantization.formats.fp4 import MXFP4, NVFP4
from shardwise.quantization.formats.fp8 import FP8
from shardwise.quantization.formats.int4 import INT4
from shardwise.quantization.formats.int8 import INT8

FORMATS = {each.name: each for each in (INT8, INT4, FP8, MXFP4, NVFP4)}
ROUNDED_FORMATS = tuple(name for name, each in FORMATS.items() if each.encode)  # those that `quantize=` takes


def smaller_formats(kind: str | None) -> list[str]:
    """The first listed of each smaller width, widest first. None stands for unquantized weights."""
    by_bits = {FORMATS[name].bits: name for name in reversed(ROUNDED_FORMATS)}
    return [by_bits[bits] for bits in sorted(by_bits, reverse=True) if kind is None or bits < FORMATS[kind].bits]
