"""A GGUF file's tensors under transformers' names, with the converter's changes undone."""

import math
import re
from collections.abc import Iterator, Mapping

from shardwise.checkpoint.gguf.architectures.common import Original
from shardwise.checkpoint.gguf.changes import Tensors
from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.keys import ROTARY_TABLES
from shardwise.checkpoint.gguf.tensors import PLAIN_TYPES, Encoded
from shardwise.errors import explained
from shardwise.logger import warn
from shardwise.quantization.codes import BLOCK, QuantFormat
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from shardwise.tensors.sources import Catalog

_DRAFT_NAMES = {f"nextn.{module}": f"L.{module}" for module in ("eh_proj", "enorm", "hnorm", "embed_tokens")} | {
    f"nextn.shared_head_{module}": f"L.shared_head.{module}" for module in ("norm", "head")
}
_FUSED_EXPERTS = {"ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight")}


def read_weights(file: GgufFile, original: Original) -> Catalog:
    """Tensors that have no name in the family keep their own, and so are refused as having no place."""
    catalog: Catalog = {}
    rounded: dict[str, int] = {}  # the weights, by type
    with explained(f"The tensors of {file.path} do not fit its metadata"):
        for layer, tensors in _by_layer(file).items():
            names = _names_in(file, original, layer)
            for step in original.steps:
                step(tensors)
            for role, tensor in tensors.items():
                if tensor.was_quantized or tensor.type not in (*PLAIN_TYPES, *KEPT_TYPES):
                    stored = file.entries[tensor.name].type
                    rounded[stored] = rounded.get(stored, 0) + math.prod(tensor.shape)
                catalog |= {name: part.listed() for name, part in _named(names, role, tensor)}
    if rounded:
        size = sum(rounded.values()) * QuantFormat("int8").block_bytes / BLOCK
        warn(
            f"Tensors of {file.path.name} that are {' or '.join(sorted(rounded))} become int8, which changes their "
            f"values slightly and takes {size / 1e6:,.1f} MB. K-quants and IQ4 types are usually held as they are."
        )
    return catalog


def _by_layer(file: GgufFile) -> dict[int | None, Tensors]:
    layers: dict[int | None, Tensors] = {}
    for name, entry in file.entries.items():
        if name not in ROTARY_TABLES:
            found = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
            layer, role = (int(found[1]), found[2]) if found else (None, name)
            layers.setdefault(layer, {})[role] = Encoded.of(name, entry)
    return layers


def _names_in(file: GgufFile, original: Original, layer: int | None) -> dict[str, str]:
    """A block for multi-token prediction is named as in checkpoints, so that only draft="mtp" reads it."""
    if layer is None:
        return {role: name for role, name in original.names.items() if role != "L" and not name.startswith("L.")}
    names = {role: name for role, name in original.names.items() if name.startswith("L.")}
    prefix, beyond = f"{original.names['L']}.{layer}.", layer - original.settings["num_hidden_layers"]
    if beyond >= 0 and f"blk.{layer}.nextn.eh_proj.weight" in file.entries:
        prefix, names = f"mtp.layers.{beyond}.", names | _DRAFT_NAMES | dict(original.draft_names)
    return {role: name.replace("L.", prefix, 1) for role, name in names.items()}


def _named(names: Mapping[str, str], role: str, tensor: Encoded) -> Iterator[tuple[str, Encoded]]:
    ours = [name for part in _FUSED_EXPERTS.get(role, (role,)) if (name := _our_name(names, part))]
    if not ours:
        yield tensor.name, tensor
    elif "#" in ours[0]:
        for index, part in enumerate(tensor.unstacked(len(ours))):
            yield ours[index % len(ours)].replace("#", str(index // len(ours))), part
    else:
        yield ours[0], tensor


def _our_name(names: Mapping[str, str], role: str) -> str | None:
    module, _, part = role.rpartition(".")
    return names.get(role, f"{names[module]}.{part}" if module in names and part in ("weight", "bias") else None)
