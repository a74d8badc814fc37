"""Which format each value of `quantize=` gives each matrix."""

import re
from collections.abc import Collection

from shardwise.errors import InvalidArgument
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS

SCHEME_BITS = {"int8": 8.5, "int4": 4.8, "fp8": 8.5}  # for a weight of a large model

# A name that these miss costs only a little accuracy.
_VALUES = re.compile(r"\b(v_proj|v_b_proj|value|v)\.weight$")
_QUERIES_AND_KEYS = re.compile(r"\b(q_proj|k_proj|query|key)\.weight$")
_DOWN = re.compile(r"\b(down_proj|w2|fc2|fc_out|mlp\.c_proj|dense_4h_to_h|output_linear)(\.weight)?$")
_TOLERANT = re.compile(r"expert|\b(gate_proj|w1|fc1|fc_in|c_fc|dense_h_to_4h)\.weight$")
_NARROW = 1024  # models that are less wide lose several times as much at the same bits


def layer_format(scheme: str, name: str, width: int) -> QuantFormat:
    """`width` is the model's hidden size."""
    if scheme != "int4":
        return QuantFormat(scheme)
    is_narrow = width < _NARROW
    if _VALUES.search(name) or (is_narrow and _QUERIES_AND_KEYS.search(name)):
        kind = "int6" if is_narrow else "int5"
    else:
        kind = "int5" if _DOWN.search(name) or (is_narrow and not _TOLERANT.search(name)) else "lut4"
    return QuantFormat(kind, has_input_scales=True)


def table_format(scheme: str) -> QuantFormat:
    """Of an embedding that is only looked up."""
    return QuantFormat("lut4", has_input_scales=True) if scheme == "int4" else QuantFormat(scheme)


def head_format(scheme: str, knows_norm: bool) -> QuantFormat:
    """6 bits are enough only where the norm before it shows which of its inputs are large."""
    if scheme != "int4":
        return QuantFormat(scheme)
    return QuantFormat("int6", has_input_scales=True) if knows_norm else QuantFormat("int8")


def smaller_schemes(scheme: str | None) -> list[str]:
    """The first listed of each smaller width, widest first. None stands for unquantized weights."""
    by_bits = {SCHEME_BITS[name]: name for name in reversed(SCHEME_BITS)}
    return [by_bits[bits] for bits in sorted(by_bits, reverse=True) if scheme is None or bits < SCHEME_BITS[scheme]]


def check_scheme(scheme: str | None, stored: Collection[str]) -> None:
    """A checkpoint in a format that `quantize=` has no likeness of may still have its other matrices rounded."""
    likes = {FORMATS[kind].counts_as for kind in stored}
    if scheme and stored and scheme not in likes and None not in likes:
        raise InvalidArgument(
            f"quantize is {scheme!r}, but the checkpoint is {' and '.join(sorted(stored))} already, and quantizing "
            "twice loses accuracy. Leave quantize out, or use the original model."
        )
