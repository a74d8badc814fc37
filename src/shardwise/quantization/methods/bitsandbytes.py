"""bitsandbytes: NF4 and FP4 in blocks of the flattened matrix, and LLM.int8 with a scale for each output.

The kernels for inference have neither of the 4-bit tables, so those codes are translated into 8-bit ones.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shardwise.errors import explained
from shardwise.logger import warn
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.fp8 import E4M3
from shardwise.quantization.formats.nf4 import NF4
from shardwise.quantization.methods.stored_module import Reader, Settings, StoredModule, check_setting, groups_in
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.quantization.views import Unsigned
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import MODEL_DTYPES, READABLE, Array
from shardwise.tensors.sources import Catalog, TensorSource, indices_of, whole
from shardwise.tensors.stored import StoredTensor

_METHOD = "bitsandbytes"
_STATE = ".weight.quant_state.bitsandbytes__"
# By table: the format, the values of its codes, and the one that the table's 1 becomes. For NF4, that one has
# the least error of any, and for FP4 none.
_Translations = Mapping[str, tuple[str, Any, float]]
_TRANSLATIONS = {"nf4": ("int8", np.arange(256) - 128, 123.25), "fp4": ("fp8", E4M3, 192)}
_KEPT = _TRANSLATIONS | {"nf4": ("nf4", NF4.values, 1)}
_KEEPS_NF4 = "shardwise_keeps_nf4"
_LARGEST_ERROR = 0.003  # of a translated level, where the largest is 1


def bitsandbytes_reader(settings: Settings) -> Reader:
    if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
        return Reader(partial(_assemble, _TRANSLATIONS), ["int8"])
    check_setting(_METHOD, "bnb_4bit_quant_type", table := settings.get("bnb_4bit_quant_type", "fp4"), _TRANSLATIONS)
    translations = _KEPT if settings.get(_KEEPS_NF4) else _TRANSLATIONS
    return Reader(partial(_assemble, translations), [translations[table][0]])


def keep_nf4(config: Any) -> None:
    """For training. A checkpoint that is read with this config then keeps its NF4 weights as they are."""
    if (settings := getattr(config, "quantization_config", None)) and settings.get("quant_method") == _METHOD:
        config.quantization_config = {**settings, _KEEPS_NF4: True}


def _assemble(translations: _Translations, catalog: Catalog) -> Catalog:
    if translations is not _KEPT and any(name.endswith(f"{_STATE}nf4") for name in catalog):
        warn(
            "NF4 weights are rounded again to int8, which changes them slightly and takes twice the memory. "
            'For 4 bits, use the original model with quantize="int4".'
        )
    result = dict(catalog)
    for name in catalog:
        module, _, table = name.partition(_STATE)
        if table:
            result[f"{module}.weight"] = _four_bit_matrix(StoredModule(result, module), table, translations)
        elif name.endswith(".SCB"):
            module = name.removesuffix(".SCB")
            result[f"{module}.weight"] = _int8_matrix(StoredModule(result, module))
    return result


def _values(tensor: TensorSource) -> Array:
    return tensor.read(whole(tensor.shape))


def _int8_matrix(parts: StoredModule) -> GroupedTensor:
    codes = parts.take("weight", ["int8"])
    outputs, inputs = codes.shape
    if parts.has("weight_format"):  # the others are tiled for particular GPUs
        check_setting(_METHOD, "weight_format", int(_values(parts.take("weight_format", ["uint8"], ()))))
    scales = _Scales(parts.take("SCB", ["float32"], (outputs,)), (outputs, 1), 1, 127)
    blocks = CodesInBlocks(Unsigned(codes), "int8")
    return GroupedTensor(codes.shape, QuantFormat("int8", "float32"), blocks, scales, None, inputs, codes.path)


def _four_bit_matrix(parts: StoredModule, table: str, translations: _Translations) -> GroupedTensor:
    check_setting(_METHOD, "the quant_type", table, _TRANSLATIONS)
    part = _STATE[1:] + table
    stored = parts.take(part, ["uint8"], parts.shape_of(part))
    with explained(f"{parts.module}.{part} in {stored.path} is not valid"):
        state = json.loads(_values(stored).tobytes())
        (outputs, inputs), size = map(int, state["shape"]), int(state["blocksize"])
        if min(outputs, inputs, size) < 1 or inputs % 2:
            raise ValueError(f"blocks of {size} in a matrix of the shape {state['shape']} are not supported")
        blocks = groups_in(outputs * inputs, size)
        nesting = (int(state["nested_blocksize"]), float(state["nested_offset"])) if "nested_offset" in state else None
    item_bytes = READABLE.get(parts.dtype_of("weight") or "", READABLE["uint8"]).itemsize  # for FSDP, they are floats
    packed = parts.take("weight", ["uint8", *MODEL_DTYPES], (outputs * inputs // 2 // item_bytes, 1))
    assert isinstance(packed, StoredTensor)
    pairs = replace(packed, dtype="uint8", shape=(outputs, inputs // 2), strides=(inputs // 2, 1))
    largest: TensorSource = parts.take("weight.absmax", ["uint8" if nesting else "float32"], (blocks,))
    if nesting:
        outer = parts.take("weight.nested_absmax", ["float32"], (groups_in(blocks, nesting[0]),))
        largest = _Nested(largest, parts.take("weight.nested_quant_map", ["float32"], (256,)), outer, *nesting)
    kind, values, one = translations[table]
    levels = parts.take("weight.quant_map", ["float32"], (16,))
    errors = np.abs(_values(levels)[:, None] - values / one)
    if not (errors.min(1) <= _LARGEST_ERROR).all():
        raise parts.error("weight.quant_map", levels, f"does not have the levels of {table}")
    codes = CodesInBlocks(_Translated(pairs, errors.argmin(1).astype(np.uint8)), kind)
    group = math.gcd(inputs, size)  # a block may go on in the next row
    scales = _Scales(largest, (outputs, inputs // group), size // group, one)
    return GroupedTensor((outputs, inputs), QuantFormat(kind, "float32"), codes, scales, None, group, packed.path)


@dataclass(frozen=True, eq=False)
class _Translated:
    pairs: TensorSource  # each byte has two inputs' codes, the first in its high half
    codes: Array  # by 4-bit code

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape[0], 2 * self.pairs.shape[1]

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows, columns = selection  # whole blocks, so each run has whole bytes
        pairs = self.pairs.read([rows, tuple(range(run.start // 2, run.stop // 2) for run in columns)])
        by_byte = np.stack([self.codes.repeat(16), np.tile(self.codes, 16)], 1).view(np.uint16)[:, 0]
        codes: Array = by_byte.take(pairs).view(np.uint8)
        return codes


@dataclass(frozen=True)
class _Nested:
    """The blocks' largest magnitudes, which are themselves quantized in blocks."""

    codes: TensorSource
    levels: TensorSource
    scales: TensorSource
    size: int
    offset: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self, selection: Sequence[Ranges]) -> Array:
        scales = _values(self.scales)[indices_of(selection[0]) // self.size]
        values: Array = _values(self.levels)[self.codes.read(selection)] * scales + np.float32(self.offset)
        return values


@dataclass(frozen=True)
class _Scales:
    """As [outputs, groups]."""

    largest: TensorSource  # [blocks]
    shape: tuple[int, ...]
    groups_in_block: int
    divisor: float

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows, groups = map(indices_of, selection)
        blocks = (rows[:, None] * self.shape[1] + groups) // self.groups_in_block
        if not blocks.size:
            return np.zeros(list(map(total_length, selection)), np.float32)
        first = int(blocks.min())
        scales: Array = self.largest.read([(range(first, int(blocks.max()) + 1),)])[blocks - first]
        return scales / np.float32(self.divisor)
