"""FP8 (e4m3) weights, with a scale for each block, each output or the whole matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardwise.quantization.codes import BLOCK, QuantFormat
from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.stored_module import (
    Reader,
    Settings,
    StoredModule,
    Tiles,
    check_block,
    check_setting,
)
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import ListedTensor
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import ListedView

E4M3_NAMES = ("F8_E4M3", "float8_e4m3fn")  # in safetensors, and in torch
_E8M0_NAMES = ("uint8", "F8_E8M0", "float8_e8m0fnu")
USUAL_BLOCK = 128, 128


@dataclass(frozen=True)
class _PowersOfTwo(ListedView):
    """E8M0 scales as bfloat16, whose exponent they are."""

    def read(self, selection: Sequence[Ranges]) -> Array:
        return self.source.read(selection).astype(np.uint16) << 7


def fp8_reader(settings: Settings) -> Reader:
    check_setting("fp8", "fmt", settings.get("fmt", "e4m3"), ("e4m3", "float8_e4m3fn"))
    check_setting("fp8", "expert_dtype", settings.get("expert_dtype") or "fp8", ("fp8",))
    block = settings.get("weight_block_size", (1, BLOCK) if settings["quant_method"] == "mxfp8" else USUAL_BLOCK)
    build = partial(fp8_matrix, block=None if block is None else check_block("weight_block_size", block))
    return Reader(partial(assemble, markers=["weight_scale_inv", "weight_scale"], build=build), ["fp8"])


def take_fp8(parts: StoredModule, part: str = "weight", *shapes: tuple[int, ...]) -> ListedView:
    return parts.take_bytes(part, E4M3_NAMES, shapes, largest=126, mask=127)


def take_e8m0(parts: StoredModule, part: str, *shapes: tuple[int, ...]) -> ListedView:
    return parts.take_bytes(part, _E8M0_NAMES, shapes, largest=254)


def take_fp8_scales(parts: StoredModule, part: str, tiles: Tiles) -> ListedTensor:
    if parts.dtype_of(part) not in _E8M0_NAMES:
        return parts.take_scales(part, *tiles.stored_shapes)
    exponents = take_e8m0(parts, part, *tiles.stored_shapes)
    return _PowersOfTwo(exponents, exponents.path, "bfloat16")


def fp8_matrix(parts: StoredModule, block: tuple[int, int] | None) -> GroupedTensor:
    # Under either name, the scale multiplies the code.
    part = "weight_scale_inv" if parts.has("weight_scale_inv") else "weight_scale"
    codes, stored = take_fp8(parts), parts.catalog.get(name := f"{parts.module}.{part}")
    if isinstance(stored, StoredTensor) and stored.shape[1::2] == (1, 1):  # ModelOpt's blocks: [rows, 1, columns, 1]
        parts.catalog[name] = replace(stored, shape=stored.shape[::2], strides=stored.strides[::2])
    tiles = Tiles(codes.shape, *_tile_of(parts, part, codes.shape, block))
    scales = take_fp8_scales(parts, part, tiles)
    quant_format, blocks = QuantFormat("fp8", scales.dtype), CodesInBlocks(codes, "fp8")
    return GroupedTensor(codes.shape, quant_format, blocks, tiles.by_output(scales), None, tiles.width, codes.path)


def _tile_of(parts: StoredModule, part: str, shape: tuple[int, ...], block: tuple[int, int] | None) -> tuple[int, int]:
    """The outputs and inputs that share a scale. A block's size cannot be told from the shapes, but the others can."""
    (outputs, inputs), stored = shape, parts.shape_of(part)
    if block and stored == Tiles(shape, *block).grid:
        return block
    if math.prod(stored) == 1:
        return outputs, inputs
    if stored in ((outputs,), (outputs, 1)):
        return 1, inputs
    if stored in ((2,), (2, 1)) and parts.module.endswith("gate_up_proj") and not block:
        return outputs // 2, inputs
    return (1, BLOCK) if parts.dtype_of(part) in _E8M0_NAMES and stored[:1] == (outputs,) else block or (1, inputs)
