"""compressed-tensors, which llm-compressor writes. Its values are signed, and stored [outputs, inputs]."""

import re
from dataclasses import dataclass
from functools import partial

from shardwise.errors import ShardwiseError, check_integer
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.fp4 import fp4_matrix, is_fp4
from shardwise.quantization.methods.fp8 import E4M3_NAMES, take_fp8, take_fp8_scales
from shardwise.quantization.methods.stored_module import (
    Reader,
    Settings,
    StoredModule,
    Tiles,
    check_block,
    check_setting,
    groups_in,
)
from shardwise.quantization.tensors import CodesInBlocks, GroupedTensor, packed_codes
from shardwise.quantization.views import Unpacked, Unsigned
from shardwise.tensors.sources import TensorSource, whole
from shardwise.tensors.views import ListedView

_LAYOUTS = tuple(f"{each}-quantized" for each in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"))
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embed_positions|word_embeddings|wte|wpe)$")
_check = partial(check_setting, "compressed-tensors")


@dataclass(frozen=True)
class _Scheme:
    is_float: bool
    bits: int
    tile: tuple[int | None, int | None]  # the outputs and inputs that share a scale; None for all
    is_symmetric: bool
    is_shuffled: bool


class _Targets:
    def __init__(self, schemes: dict[str, _Scheme]) -> None:
        self.schemes = schemes
        self._distinct = list(set(schemes.values()))
        self._patterns = {each: re.compile(each[3:]) for each in sorted(schemes) if each.startswith("re:")}

    def choose(self, module: str) -> _Scheme:
        """A target is a module's name, a pattern or a class, and they count in that order."""
        if len(self._distinct) == 1:  # even if the targets spell the names otherwise than the files do
            return self._distinct[0]
        matches = (target for target, pattern in self._patterns.items() if pattern.match(module))
        for target in (module, *matches, "Embedding" if _EMBEDDING.search(module) else "Linear"):
            if target in self.schemes:
                return self.schemes[target]
        raise ShardwiseError(
            f"{module} is quantized, but is no target of the quantization_config. Correct config.json."
        )


def compressed_tensors_reader(settings: Settings) -> Reader:
    for name in ("transform_config", "moe_sparsity_config"):
        _check(name, settings.get(name))
    _check("the sparsity_config format", (settings.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    schemes: dict[str, _Scheme] = {}
    for name, group in (settings.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            _check("the preset", name)
        if group.get("weights"):
            _check("format", group.get("format") or settings.get("format"), (*_LAYOUTS, "mixed-precision"))
            if scheme := _read_scheme(group["weights"]):
                schemes |= dict.fromkeys(group["targets"], scheme)
    floats, integers = (
        _Targets({target: each for target, each in schemes.items() if each.is_float == wanted})
        for wanted in (True, False)
    )

    def build(parts: StoredModule) -> GroupedTensor:
        if is_fp4(parts):
            return fp4_matrix(parts)
        is_float = parts.dtype_of("weight") in E4M3_NAMES or not integers.schemes
        return _matrix((floats if is_float and floats.schemes else integers).choose(parts.module), parts)

    return Reader(partial(assemble, markers=["weight_scale", "weight_packed"], build=build))


def _read_scheme(weights: Settings) -> _Scheme | None:
    """None for FP4, whose tensors tell all."""
    kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    _check("weights of the type", kind, ("int", "float"))
    _check(f"{kind} weights of num_bits", bits, (4, 8))
    _check("dynamic weights", weights.get("dynamic"))
    is_symmetric = weights.get("symmetric", True)
    is_shuffled = weights.get("actorder") in ("group", "dynamic", True)
    if kind == "float":
        _check("float weights and symmetric", is_symmetric, (True,))
        if bits == 4:
            _check("FP4's group_size", size, (16, 32))
            _check("FP4 and actorder", is_shuffled)
            return None
    _check("strategy", strategy, ("tensor", "channel", "group", "block"))
    tile: tuple[int | None, int | None] = (None, None) if strategy == "tensor" else (1, None)
    if strategy == "group":
        tile = 1, check_integer("The compressed-tensors group_size", size, 1)
    elif strategy == "block":
        block = weights.get("block_structure")
        tile = check_block("block_structure", list(map(int, block.split("x"))) if isinstance(block, str) else block)
    return _Scheme(kind == "float", bits, tile, is_symmetric, is_shuffled)


def _matrix(scheme: _Scheme, parts: StoredModule) -> GroupedTensor:
    codes, kind = _take_codes(parts, scheme)
    outputs, inputs = codes.shape
    tiles = Tiles(codes.shape, scheme.tile[0] or outputs, scheme.tile[1] or inputs)
    if scheme.is_float:
        scales = take_fp8_scales(parts, "weight_scale", tiles)
    else:
        scales = parts.take_scales("weight_scale", *tiles.stored_shapes)
    zeros = _take_zeros(parts, scheme, tiles, kind)
    return GroupedTensor(
        codes.shape,
        QuantFormat(kind, scales.dtype, has_zeros=zeros is not None),
        packed_codes(codes.source) if isinstance(codes.source, Unpacked) else CodesInBlocks(codes, kind),
        tiles.by_output(scales),
        zeros and tiles.by_output(zeros),
        parts.take_groups("weight_g_idx", inputs, tiles.width, scheme.is_shuffled),
        codes.path,
    )


def _take_codes(parts: StoredModule, scheme: _Scheme) -> tuple[ListedView, str]:
    if scheme.is_float:
        return take_fp8(parts), "fp8"
    if not parts.has("weight_packed"):  # a byte for each weight, whatever its bits
        stored = parts.take("weight", ["int8"])
        return ListedView(Unsigned(stored), stored.path, "uint8"), "int8"
    outputs, inputs = parts.take("weight_shape", ("int64", "int32"), (2,)).read(whole([2])).tolist()
    words = parts.take("weight_packed", ["int32"], (outputs, groups_in(inputs, 32 // scheme.bits)))
    return ListedView(Unpacked(words, 1, (outputs, inputs), scheme.bits), words.path, "uint8"), f"int{scheme.bits}"


def _take_zeros(parts: StoredModule, scheme: _Scheme, tiles: Tiles, kind: str) -> TensorSource | None:
    part = "weight_zero_point"
    stored = parts.catalog.get(f"{parts.module}.{part}")
    if scheme.is_symmetric:
        if stored:  # older versions wrote them all the same
            shapes = tiles.stored_shapes
            values = take_fp8(parts, part, *shapes) if scheme.is_float else parts.take(part, ["int8"], *shapes)
            if values.read(whole(values.shape)).any():
                raise parts.error(part, stored, "is not 0, though the weights are said to be symmetric")
        return None
    if stored and stored.dtype == "int32" and kind == f"int{scheme.bits}":
        rows, groups = tiles.grid
        words = parts.take(part, ["int32"], (groups_in(rows, 32 // scheme.bits), groups))
        return Unpacked(words, 0, tiles.grid, scheme.bits)
    return Unsigned(parts.take(part, ["int8"], *tiles.stored_shapes), FORMATS[kind].zero_point)
