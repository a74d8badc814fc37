"""Which of a decoder's matrices are quantized, and how."""

from collections.abc import Collection, Mapping

from shardwise.errors import InvalidArgument
from shardwise.models.spec import ModelSpec
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS, ROUNDED_FORMATS
from shardwise.quantization.tensors import QuantizedTensor, RoundedTensor
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import Transposed


def check_kind(kind: str | None, stored: Collection[str]) -> None:
    """A checkpoint in a format that `kind` cannot name may still have its other matrices rounded."""
    if kind and stored and kind not in stored and set(stored) <= set(ROUNDED_FORMATS):
        raise InvalidArgument(
            f"quantize is {kind!r}, but the checkpoint is {' and '.join(sorted(stored))} already, and quantizing twice "
            "loses accuracy. Leave quantize out, or use the original model."
        )


def formats_of(spec: ModelSpec, tensors: Mapping[str, TensorSource], kind: str | None) -> dict[str, QuantFormat]:
    """Those that the checkpoint has, and with a `kind`, those that loading gives to the other matrices."""
    stored = {name: each.quant_format for name, each in tensors.items() if isinstance(each, QuantizedTensor)}
    if kind is None:
        return stored
    layers = [linear.weight for linear in spec.layer_linears]
    check_kind(kind, {stored[name].kind for name in layers if name in stored})
    own = [name for name in (*spec.token_tables, spec.head_weight) if name not in spec.borrowed]
    tables = dict.fromkeys(own, QuantFormat(FORMATS[kind].for_vocabulary or kind))
    return dict.fromkeys(layers, QuantFormat(kind)) | tables | stored


def quantized(
    spec: ModelSpec, tensors: Mapping[str, TensorSource], quant_formats: Mapping[str, QuantFormat]
) -> dict[str, TensorSource]:
    transposed = spec.transposed_weights
    return dict(tensors) | {
        name: RoundedTensor(Transposed(tensors[name], 0, 1) if name in transposed else tensors[name], quant_format.kind)
        for name, quant_format in quant_formats.items()
        if not isinstance(tensors[name], QuantizedTensor)
    }
