"""Which of a decoder's matrices are quantized, and how."""

from collections.abc import Collection, Mapping

from shardwise.checkpoint.quantized.codes import Coding
from shardwise.checkpoint.quantized.tensors import QuantizedTensor, RoundedTensor
from shardwise.checkpoint.tensors import TensorSource
from shardwise.checkpoint.views import Transposed
from shardwise.decoder.description import Description
from shardwise.errors import InvalidArgument


def check_kind(kind: str | None, stored: Collection[str]) -> None:
    if kind and stored and kind not in stored:
        raise InvalidArgument(
            f"quantize is {kind!r}, but the checkpoint is {' and '.join(sorted(stored))} already, and rounding twice "
            "loses accuracy. Leave quantize out, or use the original model."
        )


def codings_of(description: Description, tensors: Mapping[str, TensorSource], kind: str | None) -> dict[str, Coding]:
    """Those that the checkpoint has, and with a `kind`, those that loading gives to the other matrices."""
    stored = {name: each.coding for name, each in tensors.items() if isinstance(each, QuantizedTensor)}
    if kind is None:
        return stored
    layers = [linear.weight for linear in description.layer_linears]
    check_kind(kind, {stored[name].kind for name in layers if name in stored})
    # Four bits cost more accuracy in the vocabulary than anywhere else.
    own = [name for name in (description.embedding, description.head_weight) if name not in description.borrowed]
    tables = dict.fromkeys(own, Coding("int8" if kind == "int4" else kind))
    return dict.fromkeys(layers, Coding(kind)) | tables | stored


def quantized(
    description: Description, tensors: Mapping[str, TensorSource], codings: Mapping[str, Coding]
) -> dict[str, TensorSource]:
    transposed = description.transposed_weights
    return dict(tensors) | {
        name: RoundedTensor(Transposed(tensors[name], 0, 1) if name in transposed else tensors[name], coding.kind)
        for name, coding in codings.items()
        if not isinstance(tensors[name], QuantizedTensor)
    }
