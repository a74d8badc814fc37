"""Quantized matrices in the folders that we save. docs/reference/formats.md describes the format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import BLOCK, QuantFormat, blocks_in, in_blocks, pack_codes, scale_items, unpack_codes
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.formats.traits import SUPER_BLOCK
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import GroupedTensor, QuantizedTensor
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import MODEL_DTYPES, Array
from shardwise.tensors.sources import Catalog, TensorSource, indices_of, whole

METHOD = "shardwise"
_OF_STACK = re.compile(r"(.+?)(\.transposed)?\.(\d+)")
_Types = dict[str, tuple[str, tuple[int, ...]]]  # name -> dtype, shape


def _types(name: str, quant_format: QuantFormat, shape: tuple[int, ...], groups: int) -> _Types:
    """The codes, the group of each input, the scales, and whichever other parts the format has."""
    (outputs, inputs), (shared, own) = shape, quant_format.scale_bytes
    scales = ("uint8", (outputs, groups, own)) if shared else (quant_format.scale_storage, (outputs, groups))
    types: _Types = {
        name: ("uint8", (outputs, blocks_in(inputs), quant_format.code_bytes)),
        f"{name}.groups": ("int32", (inputs,)),
        f"{name}.{quant_format.kind}_scales": scales,
    }
    if shared:
        types[f"{name}.super_scales"] = "float16", (outputs, -(-groups // SUPER_BLOCK), shared // 2)
    if quant_format.has_input_scales:
        types[f"{name}.input_scales"] = "float32", (inputs,)
    if quant_format.has_zeros:
        types[f"{name}.zeros"] = "uint8", (outputs, groups)
    if quant_format.traits.has_factors:
        types[f"{name}.factors"] = "float32", (outputs, 1)
    return types


def stored_parts(name: str, tensor: QuantizedTensor) -> tuple[_Types, Iterator[tuple[str, Array]]]:
    """The tensors that stand for it in a file, and their values a piece at a time."""
    (rows, columns), kind = whole(tensor.shape), tensor.quant_format.kind
    types = _types(name, tensor.quant_format, tensor.shape, len(np.unique(tensor.arrange(columns).groups)))
    _, groups_name, scales_name, *_ = types

    def pieces() -> Iterator[tuple[str, Array]]:
        arrangement = tensor.arrange(columns)
        places = arrangement.places
        _, first_blocks, group_of_block = np.unique(arrangement.groups, return_index=True, return_inverse=True)
        yield groups_name, group_of_block[places // BLOCK].astype(np.int32)
        shared, own = tensor.quant_format.scale_bytes
        for index, (codes, scales, zeros, factors, input_scales) in enumerate(tensor.pieces(rows, arrangement)):
            if not arrangement.is_in_order or tensor.shape[1] % BLOCK:
                codes = pack_codes(in_blocks(unpack_codes(codes, kind).reshape(len(codes), -1)[:, places]), kind)
            yield name, codes
            scales = scales.take(first_blocks, 1)
            if shared:
                items = scales[..., None].view(np.uint8)
                yield f"{name}.super_scales", items[:, ::SUPER_BLOCK, :shared].copy().view(np.float16)
                scales = items[..., shared : shared + own].copy()
            yield scales_name, scales
            if input_scales is not None and not index:
                yield f"{name}.input_scales", input_scales.ravel()[places]
            if zeros is not None:
                yield f"{name}.zeros", zeros[:, first_blocks]
            if factors is not None:
                yield f"{name}.factors", factors

    return types, pieces()


def unstacked(tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """A quantized stack is saved as a matrix for each expert."""
    result: dict[str, TensorSource] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedStack):
            is_transposed = bool(tensor.is_transposed)
            name += ".transposed" * is_transposed
            result |= {f"{name}.{index}": tensor.expert(index, is_transposed) for index in range(tensor.shape[0])}
        else:
            result[name] = tensor
    return result


def read_saved(catalog: Catalog) -> Catalog:
    catalog, scale_parts = dict(catalog), {f"{kind}_scales" for kind in FORMATS}
    stacks: dict[tuple[str, bool], dict[int, GroupedTensor]] = {}
    for scales_name in list(catalog):
        name, _, part = scales_name.rpartition(".")
        if part in scale_parts:
            matrix = _take_matrix(catalog, name, part.removesuffix("_scales"))
            if found := _OF_STACK.fullmatch(name):
                stacks.setdefault((found[1], bool(found[2])), {})[int(found[3])] = matrix
            else:
                catalog[name] = matrix
    for (name, is_transposed), experts in stacks.items():
        path = next(iter(experts.values())).path
        if max(experts) >= len(experts) or len({each.shape for each in experts.values()}) > 1:
            raise ShardwiseError(f"{path} is damaged: {name} lacks some of its experts. Copy or save the model again.")
        catalog[name] = QuantizedStack.of([experts[index] for index in sorted(experts)], is_transposed, path)
    return catalog


def _take_matrix(catalog: Catalog, name: str, kind: str) -> GroupedTensor:
    suffixes = ("groups", f"{kind}_scales", "zeros", "factors", "super_scales", "input_scales")
    names = [name, *(f"{name}.{suffix}" for suffix in suffixes)]
    parts = {each: catalog.pop(each) for each in names if each in catalog}
    codes, groups, _, zeros, factors, supers, input_scales = map(parts.get, names)
    scales, traits = parts[names[2]], FORMATS[kind]
    found = {each: (part.dtype, part.shape) for each, part in parts.items()}
    are_scales = len(scales.shape) >= 2 and (traits.scale_codes or scales.dtype in MODEL_DTYPES)
    if codes and groups and len(groups.shape) == 1 and are_scales:
        (outputs, count), (inputs,) = scales.shape[:2], groups.shape
        scale_dtype = traits.scale_codes.name if traits.scale_codes else scales.dtype
        has_zeros, has_input_scales = bool(zeros) and kind in ("int4", "int8"), bool(input_scales and traits.targets)
        quant_format = QuantFormat(kind, scale_dtype, has_zeros, has_input_scales)
        if found == _types(name, quant_format, (outputs, inputs), count):
            group_of = groups.read(whole([inputs]))
            if ((group_of >= 0) & (group_of < count)).all():
                items = _ScaleItems(scales, supers, quant_format.scale_storage) if supers else scales
                stored = codes, items, zeros, groups, codes.path, factors
                return GroupedTensor((outputs, inputs), quant_format, *stored, input_scales=input_scales)
    listed = ", ".join(f"{each} ({dtype} {list(shape)})" for each, (dtype, shape) in found.items())
    raise ShardwiseError(f"{scales.path} is damaged: {listed} make no {kind} matrix. Copy or save the model again.")


@dataclass(frozen=True)
class _ScaleItems:
    """Each group's own bytes, after those of its super-block."""

    own: TensorSource
    shared: TensorSource
    storage: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.own.shape[:2]

    def read(self, selection: Sequence[Ranges]) -> Array:
        rows, groups = selection[0], indices_of(selection[1])
        own, shared = (each.read([rows, *whole(each.shape[1:])]) for each in (self.own, self.shared))
        return scale_items(self.storage, shared.view(np.uint8).take(groups // SUPER_BLOCK, 1), own.take(groups, 1))
