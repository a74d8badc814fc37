"""FP8 (e4m3) weights, with a scale for each block, each output or the whole matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.methods.stored_module import (
    Reader,
    Settings,
    StoredModule,
    Tiles,
    assemble,
    check_block,
    check_setting,
)
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import StoredTensor
from shardwise.tensors.views import ListedView

_E4M3_NAMES = ("F8_E4M3", "float8_e4m3fn")  # in safetensors, and in torch


@dataclass(frozen=True)
class _Codes(ListedView):
    name: str

    def read(self, selection: Sequence[Ranges]) -> Array:
        codes = np.ascontiguousarray(self.source.read(selection))
        if ((codes & 127) == 127).any():  # the kernels would take it for a number
            raise ShardwiseError(f"{self.name} in {self.path} holds NaN. Download or quantize it again.")
        return codes


def fp8_reader(settings: Settings) -> Reader:
    check_setting("fp8", "fmt", settings.get("fmt", "e4m3"), ("e4m3",))
    check_setting("fp8", "expert_dtype", settings.get("expert_dtype") or "fp8", ("fp8",))
    if settings.get("weight_block_size") is not None:
        check_block("weight_block_size", settings["weight_block_size"])
    markers = ["weight_scale_inv", "weight_scale"]
    return Reader(partial(assemble, markers=markers, build=partial(_matrix, settings)), ["fp8"])


def take_fp8(parts: StoredModule, part: str = "weight", *shapes: tuple[int, ...]) -> ListedView:
    stored = parts.take(part, _E4M3_NAMES, *shapes)
    assert isinstance(stored, StoredTensor)
    return _Codes(replace(stored, dtype="uint8"), stored.path, "uint8", f"{parts.module}.{part}")


def _matrix(settings: Settings, parts: StoredModule) -> GroupedTensor:
    # Under either name, the scale multiplies the code.
    part = "weight_scale_inv" if parts.has("weight_scale_inv") else "weight_scale"
    block = settings.get("weight_block_size", (128, 128) if part == "weight_scale_inv" else None)
    codes = take_fp8(parts)
    outputs, inputs = codes.shape
    is_by_output = parts.catalog[f"{parts.module}.{part}"].shape[:1] == (outputs,)
    tiles = Tiles(codes.shape, *(block or (1 if is_by_output else outputs, inputs)))
    scales = parts.take_scales(part, *tiles.stored_shapes)
    quant_format, blocks = QuantFormat("fp8", scales.dtype), CodesInBlocks(codes, "fp8")
    return GroupedTensor(codes.shape, quant_format, blocks, tiles.by_output(scales), None, tiles.width, codes.path)
