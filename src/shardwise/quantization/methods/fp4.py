"""MXFP4 and NVFP4. All their writers put inputs 2i and 2i + 1 in the low and high half of byte i."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwise.quantization.codes import BLOCK, QuantFormat, blocks_in
from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.fp8 import E4M3_NAMES, fp8_matrix, take_e8m0
from shardwise.quantization.methods.stored_module import Reader, Settings, StoredModule, groups_in
from shardwise.quantization.tensors import GroupedTensor, PairedCodes
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import TensorSource, indices_of, whole

FLOAT_MARKERS = ("weight_scale", "weight_scale_inv", "weight_packed")


def mxfp4_reader(settings: Settings) -> Reader:
    """gpt-oss's, which has no settings."""
    return Reader(partial(assemble, markers=FLOAT_MARKERS, build=fp4_matrix), ["mxfp4"])


def is_fp4(parts: StoredModule) -> bool:
    return "uint8" in (parts.dtype_of("weight_packed"), parts.dtype_of("weight"))


def float_matrix(parts: StoredModule, block: tuple[int, int] | None = None) -> GroupedTensor:
    """FP4 or FP8, as the tensors tell."""
    return fp4_matrix(parts) if is_fp4(parts) else fp8_matrix(parts, block)


def fp4_matrix(parts: StoredModule) -> GroupedTensor:
    stored = parts.take("weight_packed" if parts.has("weight_packed") else "weight", ["uint8"])
    shape = outputs, inputs = stored.shape[0], 2 * stored.shape[1]
    codes = PairedCodes(stored)
    if parts.dtype_of("weight_scale") not in E4M3_NAMES:
        scales = take_e8m0(parts, "weight_scale", (outputs, blocks_in(inputs)))
        return GroupedTensor(shape, QuantFormat("mxfp4", "e8m0"), codes, scales, None, BLOCK, stored.path)
    scales = parts.take_bytes("weight_scale", E4M3_NAMES, [(outputs, groups_in(inputs, 16))], largest=126)
    divides = parts.has("weight_global_scale")  # compressed-tensors' divides the scales, and ModelOpt's multiplies them
    part = "weight_global_scale" if divides else "weight_scale_2"
    factors = _Factors(parts.take_scales(part, (), (1,), (1, 1)), divides, (outputs, 1))
    quant_format = QuantFormat("nvfp4", "e4m3_pair")
    return GroupedTensor(shape, quant_format, codes, _ScalePairs(scales), None, BLOCK, stored.path, factors)


@dataclass(frozen=True)
class _ScalePairs:
    """The two scales of each block as one item."""

    source: TensorSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[0], groups_in(self.source.shape[1], 2)

    def read(self, selection: Sequence[Ranges]) -> Array:
        scales = self.source.read([selection[0], *whole(self.source.shape[1:])])
        pairs = np.zeros((len(scales), self.shape[1]), np.int16)
        pairs.view(np.uint8)[:, : scales.shape[1]] = scales
        return pairs.take(indices_of(selection[1]), 1)


@dataclass(frozen=True)
class _Factors:
    """The matrix's global scale for each row, so that matrices with different ones can be joined."""

    source: TensorSource
    divides: bool
    shape: tuple[int, ...]

    def read(self, selection: Sequence[Ranges]) -> Array:
        scale = convert(self.source.read(whole(self.source.shape)).reshape(1), "float32")
        return np.full(list(map(total_length, selection)), 1 / scale if self.divides else scale, np.float32)
