"""Quantized matrices in the folders that we save. docs/saving.md describes the format."""

from collections.abc import Iterator

import numpy as np

from shardwise.checkpoint.safetensors_file import Contents, Types
from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import BLOCK, KINDS, QuantFormat, blocks_in, in_blocks, pack_codes, unpack_codes
from shardwise.quantization.stored_module import Catalog
from shardwise.quantization.tensors import GroupedTensor, QuantizedTensor
from shardwise.tensors.dtypes import MODEL_DTYPES, Array
from shardwise.tensors.sources import whole

METHOD = "shardwise"


def _types(name: str, coding: QuantFormat, shape: tuple[int, ...], groups: int) -> Types:
    """The codes, the group of each input, the scales, and any zero points."""
    outputs, inputs = shape
    types: Types = {
        name: ("uint8", (outputs, blocks_in(inputs), coding.code_bytes)),
        f"{name}.groups": ("int32", (inputs,)),
        f"{name}.{coding.kind}_scales": (coding.scale_dtype, (outputs, groups)),
    }
    return types | ({f"{name}.zeros": ("uint8", (outputs, groups))} if coding.has_zeros else {})


def contents_of(name: str, tensor: QuantizedTensor) -> Contents:
    (rows, columns), kind = whole(tensor.shape), tensor.coding.kind
    types = _types(name, tensor.coding, tensor.shape, len(np.unique(tensor.arrange(columns).groups)))
    _, groups_name, *by_group_names = types

    def pieces() -> Iterator[tuple[str, Array]]:
        arrangement = tensor.arrange(columns)
        places = arrangement.places
        _, first_blocks, group_of_block = np.unique(arrangement.groups, return_index=True, return_inverse=True)
        yield groups_name, group_of_block[places // BLOCK].astype(np.int32)
        for codes, *by_block in tensor.pieces(rows, arrangement):
            if not arrangement.is_in_order or tensor.shape[1] % BLOCK:
                codes = pack_codes(in_blocks(unpack_codes(codes, kind).reshape(len(codes), -1)[:, places]), kind)
            yield name, codes
            for part, values in zip(by_group_names, (each for each in by_block if each is not None), strict=True):
                yield part, values[:, first_blocks]

    return Contents(types, pieces())


def read_saved(catalog: Catalog) -> Catalog:
    catalog = dict(catalog)
    for scales_name in list(catalog):
        name, _, part = scales_name.rpartition(".")
        if part in [f"{kind}_scales" for kind in KINDS]:
            catalog[name] = _take_matrix(catalog, name, part.removesuffix("_scales"))
    return catalog


def _take_matrix(catalog: Catalog, name: str, kind: str) -> GroupedTensor:
    names = [name, f"{name}.groups", f"{name}.{kind}_scales", f"{name}.zeros"]
    parts = {each: catalog.pop(each) for each in names if each in catalog}
    codes, groups, _, zeros = map(parts.get, names)
    scales = parts[names[2]]
    found = {each: (part.dtype, part.shape) for each, part in parts.items()}
    if codes and groups and len(groups.shape) == 1 and len(scales.shape) == 2 and scales.dtype in MODEL_DTYPES:
        (outputs, count), (inputs,) = scales.shape, groups.shape
        coding = QuantFormat(kind, scales.dtype, zeros is not None and kind != "fp8")
        if found == _types(name, coding, (outputs, inputs), count):
            group_of = groups.read(whole([inputs]))
            if ((group_of >= 0) & (group_of < count)).all():
                return GroupedTensor((outputs, inputs), coding, codes, scales, zeros, groups, codes.path)
    listed = ", ".join(f"{each} ({dtype} {list(shape)})" for each, (dtype, shape) in found.items())
    raise ShardwiseError(f"{scales.path} is damaged: {listed} make no {kind} matrix. Copy or save the model again.")
