"""Quantized matrices in the folders that we save. docs/reference/formats.md describes the format."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import BLOCK, QuantFormat, blocks_in, in_blocks, pack_codes, unpack_codes
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import GroupedTensor, QuantizedTensor
from shardwise.tensors.dtypes import MODEL_DTYPES, Array
from shardwise.tensors.sources import Catalog, TensorSource, whole

METHOD = "shardwise"
_OF_STACK = re.compile(r"(.+?)(\.transposed)?\.(\d+)")
_Types = dict[str, tuple[str, tuple[int, ...]]]  # name -> dtype, shape


def _types(name: str, quant_format: QuantFormat, shape: tuple[int, ...], groups: int) -> _Types:
    """The codes, the group of each input, the scales, and any zero points or factors."""
    outputs, inputs = shape
    types: _Types = {
        name: ("uint8", (outputs, blocks_in(inputs), quant_format.code_bytes)),
        f"{name}.groups": ("int32", (inputs,)),
        f"{name}.{quant_format.kind}_scales": (quant_format.scale_storage, (outputs, groups)),
    }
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
        for codes, scales, zeros, factors in tensor.pieces(rows, arrangement):
            if not arrangement.is_in_order or tensor.shape[1] % BLOCK:
                codes = pack_codes(in_blocks(unpack_codes(codes, kind).reshape(len(codes), -1)[:, places]), kind)
            yield name, codes
            yield scales_name, scales[:, first_blocks]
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
    names = [name, f"{name}.groups", f"{name}.{kind}_scales", f"{name}.zeros", f"{name}.factors"]
    parts = {each: catalog.pop(each) for each in names if each in catalog}
    codes, groups, _, zeros, factors = map(parts.get, names)
    scales = parts[names[2]]
    found = {each: (part.dtype, part.shape) for each, part in parts.items()}
    scale_codes = FORMATS[kind].scale_codes
    are_scales = len(scales.shape) == 2 and (scale_codes or scales.dtype in MODEL_DTYPES)
    if codes and groups and len(groups.shape) == 1 and are_scales:
        (outputs, count), (inputs,) = scales.shape, groups.shape
        scale_dtype = scale_codes.name if scale_codes else scales.dtype
        quant_format = QuantFormat(kind, scale_dtype, zeros is not None and FORMATS[kind].values is None)
        if found == _types(name, quant_format, (outputs, inputs), count):
            group_of = groups.read(whole([inputs]))
            if ((group_of >= 0) & (group_of < count)).all():
                return GroupedTensor((outputs, inputs), quant_format, codes, scales, zeros, groups, codes.path, factors)
    listed = ", ".join(f"{each} ({dtype} {list(shape)})" for each, (dtype, shape) in found.items())
    raise ShardwiseError(f"{scales.path} is damaged: {listed} make no {kind} matrix. Copy or save the model again.")
