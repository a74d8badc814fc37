"""Seeing a weight's source as matrices of [outputs, inputs], which is how backends hold them."""

from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import Squeezed, Transposed, Window


def matrix_of(source: TensorSource, expert: int | None, is_transposed: bool) -> TensorSource:
    """`is_transposed` says that the weight has its inputs before its outputs."""
    if isinstance(source, QuantizedTensor):
        return source
    source = source if expert is None else Squeezed(Window(source, 0, range(expert, expert + 1)), 0)
    return Transposed(source, 0, 1) if is_transposed else source
