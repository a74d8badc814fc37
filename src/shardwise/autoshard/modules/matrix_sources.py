"""Seeing a weight's source as matrices of [outputs, inputs], which is how backends hold them."""

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.joined import join_rows
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import GroupedTensor, QuantizedTensor
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import Joined, ListedView, Squeezed, Transposed, Window, WithNewAxis


def matrix_of(source: TensorSource, expert: int | None, is_transposed: bool) -> TensorSource:
    """`is_transposed` says that the weight has its inputs before its outputs."""
    if quantized := _quantized(source, expert, is_transposed):
        return quantized
    source = source if expert is None else Squeezed(Window(source, 0, range(expert, expert + 1)), 0)
    return Transposed(source, 0, 1) if is_transposed else source


def stored_format(source: TensorSource, is_transposed: bool) -> QuantFormat | None:
    """The largest among its matrices, if all can be held as the checkpoint has quantized them."""
    formats = []
    for expert in range(source.shape[0]) if len(source.shape) == 3 else [None]:
        if (matrix := _quantized(source, expert, is_transposed)) is None:
            return None
        formats.append(matrix.quant_format)
    return max(formats, key=lambda each: each.block_bytes, default=None)


def has_quantized_parts(source: TensorSource) -> bool:
    if isinstance(source, QuantizedTensor | QuantizedStack):
        return True
    parts = source.parts if isinstance(source, Joined) else filter(None, [getattr(source, "source", None)])
    return any(map(has_quantized_parts, parts))


def _quantized(source: TensorSource, expert: int | None, is_transposed: bool) -> QuantizedTensor | None:
    """Through the views that transformers' conversions make, as long as they leave the blocks whole."""
    last = len(source.shape) - 1
    outputs = last if is_transposed else last - 1
    match source:
        case QuantizedTensor() if not is_transposed:
            return source
        case QuantizedStack() if expert is not None and source.is_transposed in (None, is_transposed):
            matrix = source.expert(expert, is_transposed)
            return matrix if matrix.shape == source.shape[1:][:: -1 if is_transposed else 1] else None
        case Transposed() if {source.first, source.second} == {last - 1, last}:
            return _quantized(source.source, expert, not is_transposed)
        case WithNewAxis(axis=0) if expert == 0:
            return _quantized(source.source, None, is_transposed)
        case Joined(axis=0) if expert is not None and len(source.parts) == source.shape[0]:
            return _quantized(source.parts[expert], 0, is_transposed)
        case Joined() if source.axis == outputs:
            return join_rows([_quantized(part, expert, is_transposed) for part in source.parts])
        case Window() if source.axis == outputs:
            whole = _quantized(source.source, expert, is_transposed)
            return whole.only(source.part) if isinstance(whole, GroupedTensor) else None
        case ListedView() if type(source) is ListedView:
            return _quantized(source.source, expert, is_transposed)
    return None
