"""Finding the quantized modules of a catalog by their tensors, and replacing those by matrices or stacks."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from shardwise.errors import ShardwiseError
from shardwise.quantization.methods.stored_module import StoredModule
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import GroupedTensor
from shardwise.tensors.dtypes import READABLE
from shardwise.tensors.sources import Catalog, ListedTensor
from shardwise.tensors.stored import StoredTensor

Build = Callable[[StoredModule], GroupedTensor]

# For rounding activations and the cache, which loses accuracy and does not change what the weights mean.
_ACTIVATION_ENDINGS = (
    *(f".{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
    *(".kv_scale", ".prob_scale", ".activation_scale", ".input_global_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
    *(f"_proj_{what}_scale" for what in ("input", "output", "activation")),
)
# A stack is a parameter, not a module, so its parts add to its name. These are the same parts' names in a module.
_STACK_PARTS = {
    "": "weight",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
_STACK_SCALES = re.compile(r"(\w+_proj)_(?:scales|scale_inv|weight_scale)")


def assemble(catalog: Catalog, markers: Collection[str], build: Build) -> Catalog:
    """Modules with a part among `markers` are quantized. So the settings' lists of skipped modules are not needed."""
    result = {name: each for name, each in catalog.items() if not name.endswith(_ACTIVATION_ENDINGS)}
    modules: dict[str, list[str]] = {}
    for module, _, part in (name.rpartition(".") for name in result):
        modules.setdefault(module, []).append(part)
    for module, parts in modules.items():
        if any(part in markers for part in parts):
            result[f"{module}.weight"] = _take_module(result, module, parts, build)
            continue
        for stack in {f"{module}.{found[1]}" for part in parts if (found := _STACK_SCALES.fullmatch(part))}:
            names = {part: stack + ending for ending, part in _STACK_PARTS.items() if stack + ending in result}
            result[stack] = _take_stack(result, stack, names, build)
    return result


def _take_module(catalog: Catalog, module: str, parts: list[str], build: Build) -> ListedTensor:
    weight = catalog.get(f"{module}.weight")
    if weight and len(weight.shape) == 3:  # a module that holds all the experts, as in Granite
        names = {part: f"{module}.{part}" for part in parts if part.startswith("weight")}
        return _take_stack(catalog, module, names, build)
    stored = StoredModule(catalog, module)
    matrix = build(stored)
    if weight and stored.has("weight"):
        raise stored.error("weight", weight, "is there both packed and plain")
    return matrix


def _take_stack(catalog: Catalog, stack: str, names: Mapping[str, str], build: Build) -> QuantizedStack:
    """`names` are those of its parts in the catalog."""
    parts = {part: each for part, name in names.items() if isinstance(each := catalog.pop(name), StoredTensor)}
    blocks = parts.get("weight_packed")
    codes = blocks or parts.get("weight")
    is_sound = codes and (
        codes.shape[3:] == (16,) and codes.strides[2:] == (16, 1) if blocks else len(codes.shape) == 3
    )
    if not codes or not is_sound or any(_is_own(each) and each.shape[0] != codes.shape[0] for each in parts.values()):
        listed = ", ".join(f"{names[part]} {list(each.shape)}" for part, each in parts.items())
        raise ShardwiseError(f"{listed} make no stack of experts. The checkpoint is damaged or incomplete.")
    shape, is_transposed = codes.shape, None
    if blocks:  # gpt-oss: [experts, outputs, blocks, 16], though its plain stacks are [experts, inputs, outputs]
        experts, outputs, count, _ = blocks.shape
        parts["weight_packed"] = replace(blocks, shape=(experts, outputs, 16 * count), strides=(*blocks.strides[:2], 1))
        shape, is_transposed = (experts, 32 * count, outputs), False
    elif codes.dtype == "uint8":  # two inputs in each byte, along the axis that has fewer scales
        is_transposed = "weight_scale" in parts and parts["weight_scale"].shape[1:2] != shape[1:2]
        shape = (shape[0], 2 * shape[1], shape[2]) if is_transposed else (*shape[:2], 2 * shape[2])
    return QuantizedStack(shape, codes.dtype, codes.path, partial(_expert, stack, parts, build, is_transposed))


def _is_own(tensor: StoredTensor) -> bool:
    """Whether each expert has its own part of it."""
    return math.prod(tensor.shape) > 1


def _expert(
    stack: str, parts: Mapping[str, StoredTensor], build: Build, is_transposed: bool | None, index: int, stated: bool
) -> GroupedTensor:
    """Where the tensors cannot tell which way they lie, the model's family has `stated` it."""
    step = -1 if (stated if is_transposed is None else is_transposed) else 1
    by_output = (*parts["weight"].shape[2:], 1) if "weight" in parts else None  # such scales are never transposed

    def own(tensor: StoredTensor) -> StoredTensor:
        if not _is_own(tensor):
            return replace(tensor, shape=(), strides=())
        size = READABLE[tensor.dtype].itemsize if tensor.dtype in READABLE else 1  # the others are 8-bit floats
        offset = tensor.offset + index * tensor.strides[0] * size
        order = 1 if tensor.shape[1:] == by_output else step
        return replace(tensor, offset=offset, shape=tensor.shape[1:][::order], strides=tensor.strides[1:][::order])

    module = StoredModule({f"{stack}.{part}": own(each) for part, each in parts.items()}, stack)
    matrix = build(module)
    for name, unused in module.catalog.items():
        raise module.error(name.rpartition(".")[2], unused, "has no use in this format")
    return replace(matrix, is_stored_by_input=step < 0)
